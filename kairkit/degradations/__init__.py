"""Blur, noise, JPEG and their pipelines."""
