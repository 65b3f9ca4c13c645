"""Guided filtering that restricts an appearance edit, such as a recolor, to the source's edges.

Without it, the model generates a new object where it expects one, because high noise obscures the original.
"""

import torch
from torch.nn import functional

from ...imaging.core.geometry import compute_radius

GUIDE_CHANNEL_COUNT = 4  # principal components of the source, so the cost is independent of its channel count
FILTER_RADIUS_FRACTION = 1 / 8  # of the latent's side length
VARIANCE_EPSILON = 0.003  # a lower variance is not an edge; a latent's variance is about 1
# The filter strength ramps from 0 to 1 between these fractions of a change's variance that the source explains.
LOW_EXPLAINED_VARIANCE, HIGH_EXPLAINED_VARIANCE = 0.4, 0.55
MAX_GAIN = 1.5


def compute_weighted_deviations(latent: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Center each frame of `latent` [B, C, ..., H, W] on its mean under `weight`, and return [B, ..., H * W, C].

    The deviations are scaled so that sums of their products are weighted covariances.
    """
    weight = weight / weight.sum((-2, -1), keepdim=True).clamp(min=1e-6)
    deviations = (latent - (latent * weight).sum((-2, -1), keepdim=True)) * weight.sqrt()
    return deviations.flatten(-2).movedim(1, -1)


def unsqueeze_frame_values(values: torch.Tensor) -> torch.Tensor:
    """Reshape per-frame `values` [B, ...] to [B, 1, ..., 1, 1], which broadcasts against a latent."""
    return values[:, None, ..., None, None]


def compute_pca_guide(source: torch.Tensor) -> torch.Tensor:
    """Project each frame of `source` onto its first `GUIDE_CHANNEL_COUNT` principal components."""
    deviations = compute_weighted_deviations(source, torch.ones_like(source[:, :1]))
    covariance = (deviations.mT @ deviations).double()  # in float32, `eigh` fails on 128 channels of low rank
    components = torch.linalg.eigh(covariance).eigenvectors[..., -GUIDE_CHANNEL_COUNT:].to(source)
    return (source.movedim(1, -1) @ components[..., None, :, :]).movedim(-1, 1)


def estimate_filter_strength(change: torch.Tensor, source: torch.Tensor, region: torch.Tensor) -> torch.Tensor:
    """Return a strength per frame from the R² of a ridge regression of `change` on `source` within `region`.

    It is 1 if `change` is a linear function of `source`, and 0 if it introduces a new shape.
    """
    guide = compute_weighted_deviations(compute_pca_guide(source), region)
    target = compute_weighted_deviations(change, region)
    covariance = guide.mT @ guide + VARIANCE_EPSILON * torch.eye(guide.shape[-1])
    fit = guide @ torch.linalg.solve(covariance, guide.mT @ target)
    r_squared = (1 - (target - fit).square().sum((-2, -1)) / target.square().sum((-2, -1))).nan_to_num(0.0, neginf=0.0)
    ramp = (r_squared - LOW_EXPLAINED_VARIANCE) / (HIGH_EXPLAINED_VARIANCE - LOW_EXPLAINED_VARIANCE)
    return unsqueeze_frame_values(ramp.clamp(0, 1))


def apply_box_filter(values: torch.Tensor, radius: int) -> torch.Tensor:
    """Return the local mean of `values` [H, W, ...] over the first two axes."""
    planes = values.flatten(2).movedim(-1, 0)
    for kernel_size, padding in (((2 * radius + 1, 1), (radius, 0)), ((1, 2 * radius + 1), (0, radius))):
        planes = functional.avg_pool2d(planes, kernel_size, 1, padding, count_include_pad=False)
    return planes.movedim(0, -1).reshape(values.shape)


def apply_guided_filter(change: torch.Tensor, guide: torch.Tensor, radius: int) -> torch.Tensor:
    """Apply the guided filter (He et al., 2010) to `change` [H, W, C] with `guide` [H, W, G].

    A least-squares gain of up to `MAX_GAIN` restores the amplitude that the smoothing removes.
    """
    guide, change = guide[..., :, None], change[..., None, :]
    mean_guide, mean_change = apply_box_filter(guide, radius), apply_box_filter(change, radius)
    covariance = (
        apply_box_filter(guide * guide.mT, radius)
        - mean_guide * mean_guide.mT
        + VARIANCE_EPSILON * torch.eye(guide.shape[-2])
    )
    slope = torch.linalg.solve(covariance, apply_box_filter(guide * change, radius) - mean_guide * mean_change)
    fit = guide.mT @ apply_box_filter(slope, radius) + apply_box_filter(mean_change - mean_guide.mT @ slope, radius)
    return fit[..., 0, :] * ((fit * change).sum() / fit.square().sum()).nan_to_num(1.0).clamp(1, MAX_GAIN)


def filter_change_by_source(change: torch.Tensor, source: torch.Tensor, strength: torch.Tensor) -> torch.Tensor:
    """Blend `change`, by the per-frame `strength`, with a guided-filtered copy that has only `source`'s edges."""
    filtered, guide = change.movedim(1, -1).clone(), compute_pca_guide(source).movedim(1, -1)
    radius = compute_radius(source, FILTER_RADIUS_FRACTION)
    for frame in map(tuple, strength[:, 0, ..., 0, 0].nonzero().tolist()):
        filtered[frame] = apply_guided_filter(filtered[frame], guide[frame], radius)
    return torch.lerp(change, filtered.movedim(-1, 1), strength)
