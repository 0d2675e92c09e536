"""Runs the code that a model wrote, once or in a workspace: under bubblewrap, or on a service."""
