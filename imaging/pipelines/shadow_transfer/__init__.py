"""Compositing a cutout into the user's own photo, with the shadow and reflection that a model paints for it."""
