"""PyTorch definitions of the photometric networks. Only training and tests import them."""
