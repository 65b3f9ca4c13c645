"""Patch synthesis: filling the invalid pixels of an image with copies of its valid ones, with no model."""
