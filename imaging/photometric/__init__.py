"""Matching color, exposure, sharpness and grain between images, and alpha mattes."""
