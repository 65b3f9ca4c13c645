"""Film grain synthesis: measuring the noise spectrum of a photo, and adding what a smooth patch lacks of it."""

import itertools
import zlib

import numpy as np
from einops import rearrange
from scipy.optimize import nnls

from ..core.conversion import RGB_TO_OPPONENT
from ..core.filters import gaussian_blur
from ..core.geometry import Box, get_size
from ..core.opencv import cv2
from ..core.types import Array, BoolMask

BLOCK_SIZE, MAX_BLOCKS_PER_AXIS = 16, 24
FLAT_BLOCK_QUANTILE = 0.25  # the blocks of least variance are taken to hold grain and no texture
MAX_GRAIN_STD, MIN_GRAIN_STD = 0.04, 0.001
BAND_SIGMAS = (0.6, 1.1, 1.8)  # pixels; grain is measured in the bands between these blurs
NOISE_SIGMAS = (0.1, 0.8, 1.6)  # and synthesized from white noise under these
VARIANCE_TOLERANCE = 1.2  # two samples of one grain can differ in variance by this factor
TILE_SIZE = 256
GRAIN_CONTEXT_MARGIN = 48  # pixels around a patch in which grain is measured


def sample_blocks(image: Array) -> Array:
    """Return a mosaic of evenly spaced blocks of `image`, so that the cost does not grow with its size."""
    starts = (
        np.linspace(0, n - BLOCK_SIZE, min(n // BLOCK_SIZE, MAX_BLOCKS_PER_AXIS), dtype=int) for n in image.shape[:2]
    )
    return image[np.ix_(*(np.add.outer(start, np.arange(BLOCK_SIZE)).ravel() for start in starts))]


def compute_block_means(mosaic: Array) -> Array:
    """Return the mean of each block of `mosaic`, without its border, where a blur mixes in its neighbors."""
    blocks = rearrange(mosaic, "(r y) (c x) ... -> (r c) y x ...", y=BLOCK_SIZE, x=BLOCK_SIZE)
    return blocks[:, 3:-3, 3:-3].mean((1, 2))


def compute_band_variances(mosaic: Array) -> Array:
    """Return the variances of the difference-of-Gaussians bands of RGB `mosaic`, as [block, band, opponent channel]."""
    opponent = cv2.transform(mosaic, RGB_TO_OPPONENT)
    levels = [opponent, *(gaussian_blur(opponent, sigma) for sigma in BAND_SIGMAS)]
    return np.stack([compute_block_means((fine - coarse) ** 2) for fine, coarse in itertools.pairwise(levels)], 1)


def select_flat_blocks(variances: Array, candidates: BoolMask) -> BoolMask:
    totals = variances.sum((1, 2))
    return candidates & (totals <= np.quantile(totals[candidates], FLAT_BLOCK_QUANTILE))


def estimate_missing_noise_variance(patch: Array, photo: Array, weight: Array, require_context: bool) -> Array:
    """Return the [band, opponent channel] variance that `photo` has and `patch` lacks. All three are mosaics."""
    patch_variances, photo_variances = compute_band_variances(patch), compute_band_variances(photo)
    block_weights, is_unclipped = compute_block_means(weight), np.abs(compute_block_means(photo).mean(1) - 0.5) < 0.48
    is_context, is_inside = is_unclipped & (block_weights == 0), block_weights > 0.9
    if not (is_context if require_context else is_unclipped).any():
        return np.zeros((len(BAND_SIGMAS), 3))
    # Variance that the model reproduced in the context is texture, which it may omit inside on purpose.
    is_flat = select_flat_blocks(photo_variances, is_context if is_context.any() else is_unclipped)
    existing = patch_variances[is_flat].mean(0)
    if is_inside.any():
        inside = patch_variances[select_flat_blocks(patch_variances, is_inside)].mean(0)
        existing = np.maximum(existing, inside) if is_context.any() else inside
    return np.maximum(photo_variances[is_flat].mean(0) - VARIANCE_TOLERANCE * existing, 0)


def synthesize_grain_tile(variances: Array, rng: np.random.Generator) -> Array:
    """Mix blurred white noises, by non-negative least squares, into RGB with [band, opponent channel] `variances`."""
    noises = [gaussian_blur(rng.standard_normal((TILE_SIZE, TILE_SIZE, 3), np.float32), s) for s in NOISE_SIGMAS]
    responses = np.stack([compute_band_variances(noise[: TILE_SIZE // 2]).mean((0, 2)) for noise in noises], 1)
    white = responses[:, 0]  # normalizing by white noise weights the bands equally
    amplitudes = np.sqrt([nnls(responses / white[:, None], bands / white)[0] for bands in variances.T]).T
    tile = np.sum([cv2.transform(n, RGB_TO_OPPONENT.T * a) for n, a in zip(noises, amplitudes, strict=True)], 0)
    return tile * min(MAX_GRAIN_STD / tile.std(), 1)


def match_grain(patch: Array, photo: Array, weight: Array, require_context: bool = False) -> Array:
    """Add the grain of `photo` that `patch` lacks, in place, and return `patch`. Both are [H, W, 3] over one box.

    Grain is measured where [H, W] `weight` is 0, or else under the patch, unless `require_context`. The noise is seeded
    by `photo`, so a rerun gives the same grain, and each frame of a video its own.
    """
    if min(weight.shape) < BLOCK_SIZE:
        return patch
    patch_blocks, photo_blocks, weight_blocks = map(sample_blocks, (patch, photo, weight))
    variances = estimate_missing_noise_variance(patch_blocks, photo_blocks, weight_blocks, require_context)
    if variances.sum() < 3 * MIN_GRAIN_STD**2:
        return patch
    rng = np.random.default_rng(zlib.crc32(photo_blocks.tobytes()))
    grain = np.tile(synthesize_grain_tile(variances, rng), (2, 2, 1))
    for tile in Box.from_size(get_size(patch)).split_into_tiles(TILE_SIZE):
        patch[tile.slices] += grain[Box.from_size(tile.size).translate(*rng.integers(TILE_SIZE, size=2)).slices]
    return patch
