"""Checkpoints that are already quantised, read as the floats that they stand for."""
