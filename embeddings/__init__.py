"""Learned prompt tokens: loading, saving and encoding."""
