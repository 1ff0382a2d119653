"""Weight files: reading, keys, descriptions and folding."""
