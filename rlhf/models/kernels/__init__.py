"""Fused layers, fused log-probabilities and matrix products."""
