"""Code shared by the tests, the demo and the benchmarks. ComfyUI never imports it."""
