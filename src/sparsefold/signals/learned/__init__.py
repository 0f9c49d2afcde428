"""Decoders learned from examples of real signals. Only training and export need PyTorch."""
