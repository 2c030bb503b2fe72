"""The CPU backend: SIMD kernels compiled by Numba for the processor that they run on."""
