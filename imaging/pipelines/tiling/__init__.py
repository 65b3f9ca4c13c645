"""Splitting an image into overlapping tiles for a model, and merging its results."""
