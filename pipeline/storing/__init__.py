"""Getting a model into the store: at once and dense, and later calibrated."""
