"""Algorithms that run compiled kernels on the CPU."""
