"""The recipe: its schema, the algorithm presets, and how files and overrides become one."""
