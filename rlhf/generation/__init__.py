"""Generators: tokens in, tokens and their log-probabilities out."""
