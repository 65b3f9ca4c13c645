"""One package for each job. Its entry points take and return tensors, and no pipeline imports another."""
