"""The blocks in torch, for sequences that lie end to end."""
