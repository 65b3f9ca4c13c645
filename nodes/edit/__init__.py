"""The Edit menu."""
