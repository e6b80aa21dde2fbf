"""Forests and networks: training, storage and prediction."""
