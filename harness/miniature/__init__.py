"""A small model trained on procedural scenes, which substitutes for Stable Diffusion in tests and the demo."""
