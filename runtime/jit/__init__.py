"""Compiling Python to machine code for this processor, with Numba."""
