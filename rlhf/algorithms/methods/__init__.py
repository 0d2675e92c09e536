"""Published methods, a file each. `base` has their hooks."""
