"""The Train menu."""
