"""Attention interception, cross-view attention and KV caching."""
