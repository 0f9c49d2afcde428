"""A PyTorch renderer of random scenes: the photometric networks' only training data."""
