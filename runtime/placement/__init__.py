"""Counting a model's bytes, asking the solver where they go, and explaining the answer."""
