"""Clip Fill: filling the masked regions of a video with pixels propagated and warped from its other frames."""
