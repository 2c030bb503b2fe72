"""Numbers in, placement out. Knows no files and no models."""
