"""Algorithms that consist of array operations."""
