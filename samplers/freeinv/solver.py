"""Inversion and denoising by Euler steps: DDIM for eps and v-prediction models, and the standard solver for flows."""

import random
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from ...imaging.core.batches import split_range
from ...imaging.core.geometry import Size
from .transforms import Branch, draw_branches
from .velocity_model import VelocityModel, compute_chunk_size

SOLVERS = ("lookahead", "ddim")
DISTILLED_ITERATION_COUNT = 3  # model calls per inversion step on a step-distilled model


@dataclass(frozen=True, eq=False)
class SolverOptions:
    """The settings that inversion and denoising must share to reconstruct the source."""

    solver: str
    transform: str
    seed: int
    branches: int = 1
    # (source latents, other images' latents). Each other image adds branches at a constant offset from the source.
    other_latents: tuple[torch.Tensor, torch.Tensor] | None = None

    def draw_step_branches(self, high_sigma: float, x: torch.Tensor, frames: range) -> list[Branch]:
        """Draw one step's branches, seeded by `seed` and `high_sigma` so that both directions and all frames agree."""
        rng = random.Random(f"{self.seed} {high_sigma}")
        branches = draw_branches(self.transform, self.branches, Size(*x.shape[-2:]), rng)
        if self.other_latents is None:
            return branches
        source, others = self.other_latents[0][frames.start : frames.stop], self.other_latents[1]
        return [
            *branches,
            *(replace(branch, offset=other - source + branch.offset) for other in others for branch in branches),
        ]


def build_sigma_schedule(sigma_table: torch.Tensor, step_count: int, strength: float, solver: str) -> list[float]:
    """Return ascending sigmas from 0 at uniformly spaced timesteps: 1, 21, 41 and so on for a `step_count` of 50."""
    stride = strength * len(sigma_table) / step_count
    # DDIM rounds the stride down, unless that would reduce `strength` by 10% or more.
    if solver == "ddim" and stride % 1 < stride / 10:
        stride = int(stride)
    timesteps = sorted({min(1 + int(step * stride), len(sigma_table) - 1) for step in range(step_count)})
    return [0.0, *sigma_table[timesteps].tolist()]


def predict_batch_velocity(
    velocity_model: VelocityModel, options: SolverOptions, x: torch.Tensor, sigma: float
) -> torch.Tensor:
    """Return the velocity of every frame of `x` at `sigma`, evaluated in chunks."""
    chunks = split_range(range(len(x)), compute_chunk_size(x))
    return torch.cat(
        [
            velocity_model.predict_velocity(x, sigma, frames, options.draw_step_branches(sigma, x, frames))
            for frames in chunks
        ]
    )


def invert_latent(
    velocity_model: VelocityModel,
    options: SolverOptions,
    x: torch.Tensor,
    sigmas: list[float],
    trajectory: torch.Tensor | None = None,
) -> torch.Tensor:
    """Integrate `x` from the first of the ascending `sigmas` to the last, writing each step's result to `trajectory`.

    Denoising evaluates the velocity at a step's noisier latent, which is unknown during inversion. DDIM inversion
    substitutes the cleaner latent. `lookahead` (Uni-Inv, arXiv 2504.13109) extrapolates along the previous velocity,
    which needs no extra model call. A step-distilled model's mean velocity changes too much between steps for that, so
    `lookahead` refines each estimate by fixed-point iteration.
    """
    velocity = None
    is_refined = options.solver == "lookahead" and velocity_model.is_step_distilled
    for step, (low_sigma, high_sigma) in enumerate(pairwise(sigmas)):
        if options.solver == "lookahead" and velocity is not None:
            estimate = x + (high_sigma - low_sigma) * velocity
        else:
            estimate = x * (velocity_model.get_input_scale(low_sigma) / velocity_model.get_input_scale(high_sigma))
        velocity = predict_batch_velocity(velocity_model, options, estimate, high_sigma)
        for _ in range(DISTILLED_ITERATION_COUNT - 1 if is_refined else 0):
            velocity = predict_batch_velocity(
                velocity_model, options, x + (high_sigma - low_sigma) * velocity, high_sigma
            )
        x = x + (high_sigma - low_sigma) * velocity
        velocity_model.report_progress(step, len(sigmas) - 1, x, high_sigma, velocity)
        if trajectory is not None:
            trajectory[step] = x
    return x


def denoise_latent(
    velocity_model: VelocityModel, options: SolverOptions, x: torch.Tensor, sigmas: list[float]
) -> torch.Tensor:
    """Integrate `x` by Euler steps from the last of the ascending `sigmas` to the first."""
    for step, (high_sigma, low_sigma) in enumerate(pairwise(reversed(sigmas))):
        velocity = predict_batch_velocity(velocity_model, options, x, high_sigma)
        velocity_model.report_progress(step, len(sigmas) - 1, x, high_sigma, velocity)
        x = x + (low_sigma - high_sigma) * velocity
    return x
