"""Several bundles, scored and timed on the same text."""
