"""Calibration text, and the files that traces are kept in."""
