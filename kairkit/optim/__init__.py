"""Optimisers, schedules and the moving average."""
