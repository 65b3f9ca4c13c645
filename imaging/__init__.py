"""Image processing, with no model and no ComfyUI import."""
