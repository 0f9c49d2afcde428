"""Kernels: plain Python functions that Numba compiles once on each machine."""
