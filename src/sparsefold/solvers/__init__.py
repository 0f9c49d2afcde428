"""Algorithms for sparse signals, and the planner that selects them. None imports PyTorch."""
