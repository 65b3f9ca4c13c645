"""Seeded sampling with KSampler's noise and progress reporting."""

from collections.abc import Callable

import comfy.sample
import comfy.samplers
import comfy.utils
import latent_preview
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor

from ..families.conditioning import Conditioning, Latent

SEED_MODULUS = 2**64
type ProgressCallback = Callable[[int, torch.Tensor, torch.Tensor, int], object]  # (step, prediction, latent, steps)


class SeededNoise:
    """A ComfyUI NOISE. `generate_noise` returns the initial noise, and `seed` seeds an ancestral sampler's steps."""

    def __init__(self, seed: int):
        # On the CPU, ComfyUI seeds the step noise with `seed` + 1, which equals the next variation's initial noise.
        self.initial_noise_seed, self.seed = seed % SEED_MODULUS, seed % SEED_MODULUS ^ 2**31

    def generate_noise(self, latent: Latent) -> torch.Tensor:
        return comfy.sample.prepare_noise(latent["samples"], self.initial_noise_seed, latent.get("batch_index"))


def sample_latent(
    model: ModelPatcher,
    prompts: tuple[Conditioning, Conditioning],
    latent: Latent,
    sigmas: torch.Tensor,
    cfg: float,
    sampler_name: str,
    seed: int,
    progress: ProgressCallback | None = None,
) -> torch.Tensor:
    """Denoise `latent` along `sigmas` with the (positive, negative) `prompts` and `SeededNoise(seed)`."""
    noise, sampler = SeededNoise(seed), comfy.samplers.sampler_object(sampler_name)
    args = noise.generate_noise(latent), cfg, sampler, sigmas, *prompts, latent["samples"], latent.get("noise_mask")
    disable_pbar = progress is None or not comfy.utils.PROGRESS_BAR_ENABLED
    return comfy.sample.sample_custom(model, *args, callback=progress, disable_pbar=disable_pbar, seed=noise.seed)


def create_progress_callbacks(model: ModelPatcher, steps: int, run_count: int) -> list[Callable[..., object]]:
    """Return `run_count` sampler callbacks of `steps` steps each, which share one progress bar."""
    report_progress = latent_preview.prepare_callback(model, steps * run_count)
    return [
        lambda step, x0, x, _, run_index=run_index: report_progress(run_index * steps + step, x0, x, steps * run_count)
        for run_index in range(run_count)
    ]


# This name is part of the training fingerprint of a MODEL that has the wrapper.
def with_step_seed(executor: WrapperExecutor, *args: object, **kwargs: object) -> torch.Tensor:
    """Wrap OUTER_SAMPLE so that a stock sampler uses the step noise of `SeededNoise`."""
    *leading_args, seed = args
    return executor(*leading_args, SeededNoise(seed).seed if isinstance(seed, int) else seed, **kwargs)
