"""Shared machinery. Nothing here imports `models` or `data`."""
