"""What `ModelBase` delegates to: the step, the guard and the saved state."""
