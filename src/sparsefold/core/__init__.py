"""The unrolled loop and its parts: steps, threshold rules and shrinkers."""
