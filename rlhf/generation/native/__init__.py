"""The native engine. Start at engine.py."""
