"""Training an IPM policy on captioned subjects."""
