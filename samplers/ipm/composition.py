"""Compositions: latents [B, C, H, W] low-pass filtered to the scene's coarse colors and shapes."""

import torch
from torch.nn import functional

from ...imaging.core.geometry import Size, compute_radius, limit_area
from ...imaging.core.push_pull import push_pull_fill_batch

COMPOSITION_RESOLUTION = 8  # geometric mean side length of the low-pass grid, in samples
CLEARED_MARGIN_FRACTION = 3 / 16  # width of the margin cleared around the subject, relative to the mean side length
MIN_BACKGROUND_FRACTION = 0.25  # of the background area, which must remain outside the margin


def apply_low_pass(latent: torch.Tensor) -> torch.Tensor:
    """Area-downsample `latent` to `COMPOSITION_RESOLUTION`, then upsample it bilinearly to its original size."""
    size = Size(*latent.shape[-2:])
    pooled = functional.adaptive_avg_pool2d(latent, limit_area(size, COMPOSITION_RESOLUTION))
    return functional.interpolate(pooled, size, mode="bilinear")


def dilate_subject_mask(subject_alpha: torch.Tensor, radius_fraction: float = CLEARED_MARGIN_FRACTION) -> torch.Tensor:
    """Dilate `subject_alpha` > 0 by `radius_fraction` of the mean side length, and by at least one latent pixel."""
    radius = compute_radius(subject_alpha, radius_fraction)
    return functional.max_pool2d((subject_alpha > 0).float(), 2 * radius + 1, 1, radius)


def extrapolate_latent(latent: torch.Tensor, valid_mask: torch.Tensor) -> torch.Tensor:
    """Fill `latent` [B, C, H, W] outside `valid_mask` [B, 1, H, W] by push-pull interpolation."""
    return push_pull_fill_batch(latent.movedim(1, -1), valid_mask[:, 0]).movedim(-1, 1)


def clear_subject_margin(latent: torch.Tensor, subject_alpha: torch.Tensor) -> torch.Tensor:
    """Replace the subject and a margin around it with extrapolated background. Large subjects get smaller margins."""
    valid_mask = 1 - subject_alpha
    min_area = MIN_BACKGROUND_FRACTION * valid_mask.sum((1, 2, 3), keepdim=True)
    for divisor in (8, 4, 2, 1):
        background_mask = 1 - dilate_subject_mask(subject_alpha, CLEARED_MARGIN_FRACTION / divisor)
        valid_mask = torch.where(background_mask.sum((1, 2, 3), keepdim=True) > min_area, background_mask, valid_mask)
    return extrapolate_latent(latent, valid_mask)
