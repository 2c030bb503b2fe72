"""What a model is, and its forward pass over any backend."""
