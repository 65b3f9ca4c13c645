"""LeftRefill: reference-guided inpainting on a side-by-side canvas, and novel view synthesis."""
