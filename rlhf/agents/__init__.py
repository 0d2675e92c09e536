"""Runs episodes: what the policy is asked, and what is recorded of its replies."""
