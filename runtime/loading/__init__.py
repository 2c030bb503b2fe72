"""From an open bundle to a model that runs on this machine."""
