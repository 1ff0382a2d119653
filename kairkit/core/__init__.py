"""Errors, whole files, seeds, devices, ranks, signals, logging and the byte cache."""
