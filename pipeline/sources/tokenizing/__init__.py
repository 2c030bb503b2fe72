"""The forms in which a checkpoint stores its tokenizer and its chat template."""
