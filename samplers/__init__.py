"""Sampling methods, built on ComfyUI's samplers and schedulers."""
