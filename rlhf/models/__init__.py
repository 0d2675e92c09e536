"""The stock transformers model, its adapter and head, and the token tree that runs on it."""
