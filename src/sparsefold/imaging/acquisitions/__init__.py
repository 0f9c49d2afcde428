"""Turn the arrays that instruments store into reconstruction problems, one image at a time."""
