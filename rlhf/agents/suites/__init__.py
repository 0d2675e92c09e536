"""Adapters for libraries of tasks. Each library is imported when its adapter is built."""
