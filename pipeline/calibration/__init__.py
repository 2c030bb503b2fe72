"""The samples of text that a model is traced, tuned and tested on."""
