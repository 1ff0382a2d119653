"""Scoring files of weights, and folders of results."""
