"""The seeded stream of samples, and the loaders."""
