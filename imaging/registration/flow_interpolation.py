"""Edge-aware interpolation of flow and other maps into a region, guided by an image that shows the region."""

import numpy as np
from scipy.linalg import lapack

from ..core.arrays import compute_squared_norm, multiply_channels
from ..core.geometry import get_size, scale_size
from ..core.resize import resize_image
from ..core.transforms import create_pixel_grid
from ..core.types import Array

BLOCK_SIZE = 3  # pixels; smoothing runs on blocks of this side
SMOOTHING_RADIUS = 7  # blocks, where the guide has no edge
EDGE_SIGMA = 0.025  # the color difference that reduces the link between two blocks to 1/e
MIN_LINK_WEIGHT = 0.001  # across the strongest edge
SLOPE_RIDGE = 3  # square blocks; regularizes slopes that are fitted to a smaller area


def downsample_to_blocks(image: Array) -> Array:
    return resize_image(image, scale_size(get_size(image), 1 / BLOCK_SIZE))


def apply_fast_global_smoother(values: Array, weight: Array, guide: Array) -> Array:
    """Return local means of [C, H, W] `values` under `weight`, by the fast global smoother (Min et al., 2014).

    Smoothing stops at the edges of [H, W, 3] `guide`.
    """
    sums = np.concatenate([values, np.ones((1, *weight.shape))]) * (weight + 1e-9)
    links = []
    for image in (guide, guide.transpose(1, 0, 2)):
        link = np.zeros(get_size(image))
        link[:, :-1] = MIN_LINK_WEIGHT + np.exp(-np.sqrt(compute_squared_norm(np.diff(image, axis=1))) / EDGE_SIGMA)
        links.append(link.ravel())
    for strength in (SMOOTHING_RADIUS**2, SMOOTHING_RADIUS**2 / 4):
        for coupling in (strength * axis_links for axis_links in links):
            # All rows are solved as one tridiagonal system, with no link from the end of one to the next.
            solved = lapack.dptsv(1 + coupling + np.roll(coupling, 1), -coupling[:-1], sums.reshape(len(sums), -1).T)[2]
            sums = solved.T.reshape(sums.shape).transpose(0, 2, 1)
    return sums[:-1] / sums[-1]


def interpolate_edge_aware(values: Array, weight: Array, guide: Array) -> Array:
    """Interpolate [H, W] or [H, W, C] `values` from where `weight` is high, by means that stop at edges of `guide`."""
    block_weight = downsample_to_blocks(weight)
    sums = np.atleast_3d(downsample_to_blocks(multiply_channels(values, weight))).transpose(2, 0, 1)
    means = apply_fast_global_smoother(sums / (block_weight + 1e-9), block_weight, downsample_to_blocks(guide))
    return resize_image(means.transpose(1, 2, 0).astype(np.float32), get_size(values))


def interpolate_flow(flow: Array, weight: Array, guide: Array) -> tuple[Array, Array]:
    """Interpolate [H, W, 2] `flow` by edge-aware local affine fits, as EpicFlow does (Revaud et al., 2015).

    Return the fitted flow, and the [H, W] variance of its residual in square pixels.
    """
    size, block_weight = get_size(flow), downsample_to_blocks(weight)
    x, y = create_pixel_grid(get_size(block_weight)).astype(np.float64).transpose(2, 0, 1)
    u, v = (downsample_to_blocks(flow[..., axis] * weight) / (block_weight + 1e-9) for axis in range(2))
    terms = [x, y, x * x, x * y, y * y, u, v, u * x, v * x, u * y, v * y, u * u + v * v]
    means = apply_fast_global_smoother(np.stack(terms), block_weight, downsample_to_blocks(guide))
    mean_x, mean_y, mean_flow = means[0], means[1], means[5:7]
    xx, xy, yy = means[2] - mean_x**2 + SLOPE_RIDGE, means[3] - mean_x * mean_y, means[4] - mean_y**2 + SLOPE_RIDGE
    cov_x, cov_y = means[7:9] - mean_flow * mean_x, means[9:11] - mean_flow * mean_y
    determinant = xx * yy - xy**2
    slope_x, slope_y = (yy * cov_x - xy * cov_y) / determinant, (xx * cov_y - xy * cov_x) / determinant
    fitted = (mean_flow + slope_x * (x - mean_x) + slope_y * (y - mean_y)).transpose(1, 2, 0)
    variance = np.maximum(means[11] - (mean_flow**2 + slope_x * cov_x + slope_y * cov_y).sum(0), 0)
    return resize_image(fitted.astype(np.float32), size), resize_image(variance.astype(np.float32), size)
