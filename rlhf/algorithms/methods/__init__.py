"""Published methods, a file each. `base` has the moments at which they may act."""
