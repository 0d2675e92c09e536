"""The controller. Start at loop.py."""
