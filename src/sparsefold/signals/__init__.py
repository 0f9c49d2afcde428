"""Sparse signals from y = A x + noise."""
