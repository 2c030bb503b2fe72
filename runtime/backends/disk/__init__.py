"""The disk tier: cold neurons that are read when a token needs them."""
