"""Inversion of a latent, recording the trajectory and the settings that denoising needs."""

from dataclasses import dataclass, replace
from functools import partial

import comfy.sample
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ...families.conditioning import Conditioning, Latent
from ...families.family import detect_family
from ...families.schedule import (
    check_builtin_schedule,
    compute_sigmas,
    count_fixed_steps,
    get_fixed_sigmas,
    get_sigma_table,
    is_flow_model,
    subsample_sigmas,
)
from ...families.support import check_image_model, check_invertible, is_step_distilled
from ...imaging.core.validation import validate_finite
from .previews import create_preview_renderer
from .runner import run_solver
from .solver import SolverOptions, build_sigma_schedule, invert_latent

MAX_TRAJECTORY_GB = 16


@dataclass(frozen=True, eq=False)
class InversionRequest:
    """The inputs of FreeInv Invert, other than the model and the `SolverOptions`."""

    latent: Latent
    source: Conditioning
    steps: int
    strength: float
    others: Latent | None = None
    vae: VAE | None = None


@dataclass(frozen=True, eq=False)
class Inversion:
    trajectory: torch.Tensor  # [len(sigmas), B, C, ..., H, W], in the model's latent space
    sigmas: list[float]  # ascending from 0
    solver_options: SolverOptions
    source: Conditioning
    noise_mask: torch.Tensor | None
    latent_space: str
    vae: VAE | None  # for previews

    def validate_model(self, model: ModelPatcher) -> None:
        check_invertible(model, self.trajectory.shape[1])
        if describe_latent_space(model) != self.latent_space:
            raise ValueError(
                f"`inversion` was made with a {self.latent_space} model, "
                f"but `model` is a {describe_latent_space(model)} model. "
                "Connect the same checkpoint to FreeInv Invert and FreeInv KSampler."
            )


def describe_latent_space(model: ModelPatcher) -> str:
    model_type = "flow" if is_flow_model(model) else "diffusion"
    return f"{type(model.get_model_object('latent_format')).__name__} {model_type}"


def convert_to_model_space(model: ModelPatcher, latent: Latent, input_name: str) -> torch.Tensor:
    """Validate `latent`, and return its samples in `model`'s latent space as float32 on the CPU."""
    samples, channel_count = latent["samples"], model.get_model_object("latent_format").latent_channels
    if not samples.is_nested and not samples.any():
        raise ValueError(f"`{input_name}` is an empty latent (all zeros). Connect an image through VAE Encode.")
    if samples.is_nested or samples.ndim not in (4, 5) or samples.shape[1] != channel_count:
        raise ValueError(
            f"`{input_name}` has the shape {tuple(samples.shape)}, but `model` takes image or video latents of "
            f"{channel_count} channels. Encode it with the model's VAE."
        )
    validate_finite(samples, input_name)
    samples = comfy.sample.fix_empty_latent_channels(model, samples)
    return model.get_model_object("process_latent_in")(samples.to("cpu", torch.float32))


def compute_inversion_sigmas(
    model: ModelPatcher, request: InversionRequest, solver: str, latent: torch.Tensor
) -> list[float]:
    """Return ascending sigmas from 0: those of the model's own schedule, or else uniformly spaced timesteps."""
    if (fixed_sigmas := get_fixed_sigmas(model, "simple")) is not None:
        sigmas = subsample_sigmas(fixed_sigmas[-count_fixed_steps(fixed_sigmas, request.strength) - 1 :], request.steps)
    elif is_step_distilled(model) or detect_family(model.get_model_object("diffusion_model")).scheduler_node:
        sigmas = compute_sigmas(model, "simple", request.steps, denoise=request.strength, latent=latent)
    else:
        check_builtin_schedule(model)
        return build_sigma_schedule(get_sigma_table(model), request.steps, request.strength, solver)
    return sigmas.unique().tolist()


def record_inversion(model: ModelPatcher, request: InversionRequest, options: SolverOptions) -> Inversion:
    """Invert `request.latent` under `request.source` at CFG 1, and record the latent at each sigma."""
    check_invertible(model)
    latent = convert_to_model_space(model, request.latent, "latent")
    check_image_model(model, len(latent))
    if request.others is not None:
        other_latents = convert_to_model_space(model, request.others, "others")
        if other_latents.shape[1:] != latent.shape[1:]:
            raise ValueError(
                f"`others` has latents of {tuple(other_latents.shape[1:])} but `latent` has {tuple(latent.shape[1:])}. "
                "Resize the other images to the source's size before encoding them."
            )
        options = replace(options, other_latents=(latent, other_latents))
    sigmas = compute_inversion_sigmas(model, request, options.solver, latent)
    if (trajectory_gb := len(sigmas) * latent.nbytes / 1e9) > MAX_TRAJECTORY_GB:
        raise ValueError(
            f"`latent` has {len(latent)} frames, whose trajectory takes {trajectory_gb:.0f} GB at "
            f"`steps`={request.steps}; the maximum is {MAX_TRAJECTORY_GB} GB. Lower `steps`, or split the video."
        )
    trajectory = latent.expand(len(sigmas), *latent.shape).clone()
    solve = partial(invert_latent, options=options, x=latent, sigmas=sigmas, trajectory=trajectory[1:])
    preview = create_preview_renderer(model, request.vae, latent)
    run_solver(model, {"positive": request.source}, 1.0, latent, sigmas, solve, preview=preview)
    noise_mask = request.latent.get("noise_mask")
    return Inversion(trajectory, sigmas, options, request.source, noise_mask, describe_latent_space(model), request.vae)
