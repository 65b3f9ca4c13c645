"""Parity between Easel's nodes at their defaults and the diffusers reference, given the same canvas and noise."""

from dataclasses import replace
from typing import Any

import comfy.sample
import torch
from comfy.k_diffusion.sampling import default_noise_sampler

from ..embeddings.files import ANY_ENCODER_KEY, save_tokens
from ..nodes.fill.sampling import LeftRefillSampler
from ..samplers.seeded import SeededNoise
from .calls import call_node
from .checkpoints import use_temporary_embeddings_directory
from .diffusers_reference import build_ddim_scheduler, build_narrow_model_pair
from .images import load_stereo_motorcycle


def compute_relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result - expected).norm() / expected.norm())


class ParityCase:
    def __init__(self, panel_size: int = 128) -> None:
        checkpoint, self.diffusers_reference = build_narrow_model_pair()
        self.token_embeddings = 0.02 * torch.randn(50, 1024, generator=torch.Generator().manual_seed(0))
        with use_temporary_embeddings_directory() as directory:
            save_tokens({ANY_ENCODER_KEY: self.token_embeddings}, directory / "random.safetensors")
            self.job = replace(checkpoint, tokens="random.safetensors", panel_size=panel_size).build_fill_job(
                *load_stereo_motorcycle()
            )
        self.easel_latent = self.sample_with_easel()
        self.device = checkpoint.model.load_device

    def sample_with_easel(self, **widgets: Any) -> Any:
        return call_node(LeftRefillSampler, **self.job, **widgets)["samples"]

    def sample_with_diffusers(
        self, full_noise: bool = False, steps: int = 50, **recipe_overrides: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the outputs of `DiffusersReference.sample_leftrefill`, called with `recipe_overrides`.

        The authors start from unit-variance noise (`full_noise`). ComfyUI scales it to the first timestep's noise
        level.
        """
        noise, first_timestep = comfy.sample.prepare_noise(self.easel_latent, 0), 1001 - 1000 // steps
        initial_latent = (
            noise if full_noise else noise * (1 - build_ddim_scheduler().alphas_cumprod[first_timestep]).sqrt()
        )
        noise_sampler = default_noise_sampler(noise.to(self.device), SeededNoise(0).seed)
        canvas, mask = self.job["canvas"], self.job["mask"]
        return self.diffusers_reference.sample_leftrefill(
            canvas,
            mask,
            self.token_embeddings,
            initial_latent,
            lambda: noise_sampler(None, None).cpu(),
            steps,
            **recipe_overrides,
        )
