"""Batches, their masks and padding, and the sources that yield them."""
