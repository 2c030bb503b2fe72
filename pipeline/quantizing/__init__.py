"""Quantising weights to few bits where it harms the output least."""
