"""From option files to checked options; registries; users' code."""
