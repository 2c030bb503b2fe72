"""Fitting, sizing and thresholding what selects neurons."""
