"""The hybrid backend: CUDA kernels through CuPy, working beside the CPU backend."""
