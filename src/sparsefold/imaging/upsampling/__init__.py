"""Guided upsampling by any factor, with the degradation estimated from the images."""
