"""Accuracy and areas of a class map, with intervals; reference samples; change."""
