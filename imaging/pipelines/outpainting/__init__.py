"""Placing a subject on an empty canvas, and compositing it into the scene that a model paints."""
