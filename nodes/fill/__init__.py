"""The Fill menu."""
