"""Scores of a map against the truth."""
