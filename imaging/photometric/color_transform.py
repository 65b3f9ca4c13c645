"""A global color transform that gives a reference the exposure and white balance of the target."""

import numpy as np

from ..core.arrays import compute_squared_norm, compute_upper_median, get_max_channel
from ..core.opencv import cv2
from ..core.types import Array

MAX_RUN_LENGTH = 16
MIN_RUN_COUNT = 100
MAX_SAMPLE_COUNT = 4000
MIN_SIGNAL_FRACTION = 0.3  # of a variance, that remains in the means of runs
MAX_NOISE_VARIANCE = 0.06**2
GAIN_RIDGE = 0.1  # of the noise variance
TONE_RIDGE = 0.3  # likewise
ERROR_RIDGE = 0.3  # of the variance of the runs' residuals
CLIPPING_LEVEL = 0.97  # brighter pixels may be clipped, and get almost no weight


def compute_geman_mcclure_weights(prior: Array, squared_errors: Array) -> Array:
    """Return [N] Geman-McClure weights, scaled by the median of `squared_errors`, times `prior`, summing to 1."""
    weights = prior / (1 + squared_errors / (2 * compute_upper_median(squared_errors) + 1e-5)) ** 2
    return weights / weights.sum()


def is_noise_dominated(runs: Array) -> bool:
    """Whether the colors of [length, runs, 3] `runs` vary mostly by noise along their direction of least variance."""
    variances, axes = np.linalg.eigh(np.cov(runs.reshape(-1, 3).T))
    run_mean_variance = np.var(runs.mean(0) @ axes[:, 0])
    return bool(variances[0] < MAX_NOISE_VARIANCE and run_mean_variance < MIN_SIGNAL_FRACTION * variances[0] + 1e-9)


def sample_pixel_runs(source: Array, weight: Array) -> Array:
    """Return [run length, runs] flat indices: evenly spaced runs of consecutive nonzero pixels of [H, W] `weight`.

    The length is 1 unless `source` is noise-dominated, since averaging also removes contrast that the fit needs.
    """
    indices = np.flatnonzero(weight)
    if (run_length := min(len(indices) // MIN_RUN_COUNT, MAX_RUN_LENGTH)) > 1:
        runs = indices[: len(indices) // run_length * run_length].reshape(-1, run_length)
        runs = runs[:: runs.size // MAX_SAMPLE_COUNT + 1].T
        if is_noise_dominated(source.reshape(-1, 3).take(runs, 0)):
            return runs
    return indices[None, :: len(indices) // MAX_SAMPLE_COUNT + 1]


def estimate_noise_variance(residuals: Array, weights: Array) -> float:
    """Return the geometric mean, under `weights`, of the variances within the [length, runs, 3] `residuals`.

    Misalignment affects only the runs that cross an edge, and so has little effect on it.
    """
    variances = compute_squared_norm(residuals - residuals.mean(0)).mean(0)
    return float(np.exp(weights @ np.log(variances + 1e-10)))


def fit_color_transform(source: Array, target: Array, weight: Array, with_tone_curve: bool = True) -> Array:
    """Fit the [3, 7] matrix on (RGB, sqrt(RGB), 1) from `source` to `target`, by iteratively reweighted least squares.

    [H, W] `weight` selects the pixels. The gain and offset match the mean and standard deviation of each channel
    (Reinhard et al., 2001). Without `with_tone_curve` that is all, which suffices for frames from one camera.

    Where the samples vary only by noise, as chrominance does in a gray scene, a fit to single pixels would attenuate
    that direction (regression dilution). There the fit uses the means of runs of pixels, which have little noise,
    and is regularized by the noise within the runs.
    """
    if (indices := sample_pixel_runs(source, weight)).size == 0:
        return np.eye(3, 7)
    source_runs, target_runs = (image.reshape(-1, 3).take(indices, 0) for image in (source, target))
    is_clipped = get_max_channel(np.maximum(source_runs, target_runs)) > CLIPPING_LEVEL
    pixel_weights = weight.ravel()[indices] * np.where(is_clipped, 0.01, 1)
    prior = pixel_weights.sum(0)

    def average_runs(values: Array) -> Array:
        means: Array = np.einsum("pr,prc->rc", pixel_weights, values) / prior[:, None]
        return means

    x, y = average_runs(source_runs), average_runs(target_runs)
    weights, gain = prior / prior.sum(), np.ones(3)
    for _ in range(4 if with_tone_curve else 3):
        mean_x, mean_y = weights @ x, weights @ y
        dx, dy = x - mean_x, y - mean_y
        noise = estimate_noise_variance(target_runs - source_runs * gain, weights)
        # Regression would attenuate a slightly misaligned reference, so the gain is the ratio of standard deviations.
        # On a flat area it tends to the ratio of means.
        mean_ratio, floor = ((mean_y + 0.02) / (np.abs(mean_x) + 0.02)).clip(0.2, 5), 1e-4 + GAIN_RIDGE * noise
        gain = np.sqrt((weights @ dy**2 + floor * mean_ratio**2) / (weights @ dx**2 + floor))
        errors = compute_squared_norm(dy - dx * gain)
        weights = compute_geman_mcclure_weights(prior, errors)
    matrix = np.c_[np.eye(3, 6) * gain[:, None], mean_y - gain * mean_x]
    if not with_tone_curve:
        return matrix
    # Ridge regression adds a tone curve and channel mixing, regularized in proportion to the residual error.
    features, residuals = np.c_[x, average_runs(np.sqrt(np.abs(source_runs))), np.ones(len(x))], dy - dx * gain
    refinement = np.zeros((7, 3))
    for _ in range(3):
        noise = estimate_noise_variance(
            target_runs - apply_color_transform(source_runs, matrix + refinement.T), weights
        )
        ridge = (ERROR_RIDGE * weights @ errors + TONE_RIDGE * noise + 1e-8) * np.diag([1, 1, 1, 1, 1, 1, 0])
        weighted = features.T * weights
        refinement = np.linalg.solve(weighted @ features + ridge, weighted @ residuals)
        errors = compute_squared_norm(residuals - features @ refinement)
        weights = compute_geman_mcclure_weights(prior, errors)
    return matrix + refinement.T


def apply_color_transform(rgb: Array, matrix: Array) -> Array:
    """Apply the [3, 7] `matrix` of `fit_color_transform` to [H, W, 3] `rgb`."""
    linear = cv2.transform(rgb, matrix[:, [0, 1, 2, 6]])
    return cv2.add(linear, cv2.transform(np.sqrt(np.abs(rgb)), matrix[:, 3:6])) if matrix[:, 3:6].any() else linear
