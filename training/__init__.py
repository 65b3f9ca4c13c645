"""The shared training loop, and the LeftRefill and IPM training tasks."""
