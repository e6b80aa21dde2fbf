"""A class for each segment or supplied field."""
