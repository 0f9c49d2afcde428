"""Validation, threads, progress bars and other helpers that every layer uses."""
