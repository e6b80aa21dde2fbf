"""Labels, and the pixels that models learn from."""
