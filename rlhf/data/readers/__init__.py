"""The file formats and the hub. `files.py` picks the reader for a path."""
