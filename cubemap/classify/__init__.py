"""Apply a model tile by tile."""
