"""Scoring: built-in rules and users' functions, each with a deadline."""
