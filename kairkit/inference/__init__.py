"""Running a network on inputs of any size."""
