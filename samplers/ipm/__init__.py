"""IPM (Han et al., ICCV 2025): outpainting from an intermediate timestep, to prevent subject expansion."""
