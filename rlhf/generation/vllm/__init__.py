"""The vLLM engine. Only a worker that uses it imports this package."""
