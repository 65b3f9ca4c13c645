"""Building [reference | target] canvases for a model, and compositing its fill into the target."""
