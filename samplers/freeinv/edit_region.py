"""Estimation of the edit region from the difference between two prompts' predictions (DiffEdit, arXiv 2210.11427)."""

import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import functional

from ...families.conditioning import Conditioning
from ...imaging.core.batches import split_range
from ...imaging.core.geometry import compute_radius
from .guided_filter import compute_weighted_deviations, unsqueeze_frame_values
from .inversion import Inversion
from .runner import run_solver
from .velocity_model import VelocityModel, compute_chunk_size, get_identity_branches

PROBE_STEP_FRACTIONS = (0.5, 0.7, 0.9)  # of the inversion's steps; these noise levels determine shape and color
BLUR_RADIUS_FRACTION = 1 / 16  # of the latent's side length
# The region ramps from 0 to 1 between these fractions of the peak disagreement.
LOW_RELATIVE_DISAGREEMENT, HIGH_RELATIVE_DISAGREEMENT = 0.15, 0.3
DISAGREEMENT_EPSILON = 1e-6


def get_sigma_index(inversion: Inversion, step_fraction: float) -> int:
    return max(1, round(step_fraction * (len(inversion.sigmas) - 1)))


def measure_disagreement(model: ModelPatcher, inversion: Inversion, positive: Conditioning) -> torch.Tensor:
    """Return the blurred RMS difference [B, 1, ..., H, W] between the clean predictions of the source and `positive`.

    Both prompts are evaluated on the recorded trajectory at `PROBE_STEP_FRACTIONS`, as in DiffEdit's mask estimation.
    """
    trajectory, sigmas = inversion.trajectory, inversion.sigmas
    sigma_indices = sorted({get_sigma_index(inversion, fraction) for fraction in PROBE_STEP_FRACTIONS})

    def compare_predictions(velocity_model: VelocityModel) -> torch.Tensor:
        mean_square = torch.zeros_like(trajectory[0, :, :1])
        for frames in split_range(range(trajectory.shape[1]), compute_chunk_size(trajectory[0])):
            for index in sigma_indices:
                source_velocity, edited_velocity = (
                    velocity_model.predict_velocity(
                        trajectory[index], sigmas[index], frames, get_identity_branches(trajectory), {"positive": name}
                    )
                    for name in ("source", "positive")
                )
                difference = sigmas[index] * (edited_velocity - source_velocity)
                mean_square[frames] += difference.square().mean(1, keepdim=True) / len(sigma_indices)
        return blur_disagreement(mean_square).sqrt()

    prompts = {"positive": positive, "source": inversion.source}
    return run_solver(model, prompts, 1.0, trajectory[0], sigmas, compare_predictions)


def blur_disagreement(maps: torch.Tensor) -> torch.Tensor:
    """Apply a box filter to the last two axes of `maps` [B, 1, ..., H, W]."""
    radius = compute_radius(maps, BLUR_RADIUS_FRACTION)
    planes = functional.avg_pool2d(maps.flatten(1, -3), 2 * radius + 1, 1, radius, count_include_pad=False)
    return planes.view(maps.shape)


def predict_clean_latent(
    model: ModelPatcher, inversion: Inversion, prompt: Conditioning, step_fraction: float
) -> torch.Tensor:
    """Return the model's clean prediction under `prompt` for the noise-free source, at the sigma of `step_fraction`.

    The recorded noisy latent is not used, because its noise is biased toward the source prompt.
    """
    source, sigma = inversion.trajectory[0], inversion.sigmas[get_sigma_index(inversion, step_fraction)]

    def denoise_source(velocity_model: VelocityModel) -> torch.Tensor:
        chunks = split_range(range(len(source)), compute_chunk_size(source))
        return source - sigma * torch.cat(
            [velocity_model.predict_velocity(source, sigma, frames, get_identity_branches(source)) for frames in chunks]
        )

    return run_solver(model, {"positive": prompt}, 1.0, source, inversion.sigmas, denoise_source, disable_progress=True)


def measure_subject_visibility(prediction: torch.Tensor, source: torch.Tensor, region: torch.Tensor) -> torch.Tensor:
    """Return each frame's covariance in `region` between `source` and the source prompt's `prediction`.

    It is near 0 in a frame without the subject. Disagreement cannot detect such a frame, because at high noise both
    prompts generate their subject in it.
    """
    products = compute_weighted_deviations(prediction, region) * compute_weighted_deviations(source, region)
    return unsqueeze_frame_values(products.sum((-2, -1)).clamp(min=0))


def compute_peak(maps: torch.Tensor, is_batch_video: bool) -> torch.Tensor:
    """Return the maximum of the whole batch if `is_batch_video`, or else of each item, so items stay independent."""
    peaks = maps.amax(tuple(range(1, maps.ndim)), keepdim=True)
    return peaks.amax().expand_as(peaks) if is_batch_video else peaks


def compute_edit_region(disagreement: torch.Tensor, peak: torch.Tensor, preserve: float) -> torch.Tensor:
    """Soft-threshold `disagreement / peak` into a mask, 1 = editable, that fills the image as `preserve` falls to 0.

    Identical prompts give an empty region at `preserve` 1, and a full one below it, so that a LoRA can take effect.
    """
    relative = torch.where(peak > DISAGREEMENT_EPSILON, disagreement / peak, float(preserve < 1)) / preserve
    ramp = (relative - LOW_RELATIVE_DISAGREEMENT) / (HIGH_RELATIVE_DISAGREEMENT - LOW_RELATIVE_DISAGREEMENT)
    return ramp.clamp(0, 1)
