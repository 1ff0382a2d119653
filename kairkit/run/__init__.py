"""The run folder, checkpoints, validation and launching."""
