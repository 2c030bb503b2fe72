"""Scoring a bundle against its dense self, and against the float model."""
