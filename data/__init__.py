"""Datasets, and the stream of batches that is drawn from them."""
