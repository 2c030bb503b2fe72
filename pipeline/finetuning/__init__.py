"""Converting a model to ReLU, or making a ReLU model sparser."""
