"""Checks and times the GPU paths, on random weights and without a network."""
