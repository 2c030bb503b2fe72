"""Each computes a model's blocks: on the CPU, with GPUs, with a disk, or in NumPy."""
