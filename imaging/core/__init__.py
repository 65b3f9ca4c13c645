"""Image primitives that every pipeline shares. Images are float32 NumPy arrays [H, W, C], and masks [H, W]."""
