"""Loaded by every Python process that a test starts, since this folder is on its PYTHONPATH."""

from fork_client import hand_over

hand_over()
