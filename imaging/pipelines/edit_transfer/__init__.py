"""Transferring the change in an editing model's result to the original image, at the original's resolution."""
