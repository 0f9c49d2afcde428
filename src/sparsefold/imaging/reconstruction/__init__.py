"""Reconstruct an image from the measurements of any linear operator, with an optional guide."""
