"""Finding how one image maps onto another: features, homographies, optical flow and similarity measures."""
