"""The HTTP APIs through which an existing agent reaches the policy."""
