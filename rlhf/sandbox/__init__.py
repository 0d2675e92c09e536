"""Runs the Python code that a model wrote: under bubblewrap, or on a sandbox service."""
