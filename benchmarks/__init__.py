"""Every figure in the docs: `make evaluate`, `make bench` and `make verify`."""
