"""Masked sampling with one reference on any narrow transformer, without Easel's fill nodes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import nodes as stock
import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import KSampler
from node_helpers import conditioning_set_values

from ..families.conditioning import encode_text
from ..samplers.seeded import sample_latent
from .calls import call_node
from .editing_models import EDITING_MODELS, build_editing_checkpoint
from .instruction_models import build_random_checkpoint
from .reference_prompts import attach_references

HEIGHT, WIDTH = 144, 176  # an odd token count on both axes

type Components = tuple[ModelPatcher, Any, Any]  # MODEL, CLIP, VAE


def build_components(name: str) -> Components:
    """Return the components for `name`, a key of `EDITING_MODELS` or an argument of `build_random_checkpoint`."""
    if name not in EDITING_MODELS:
        return build_random_checkpoint(name)
    checkpoint = build_editing_checkpoint(name)
    return checkpoint.model, checkpoint.clip, checkpoint.vae


get_components: Callable[[str], Components] = cache(build_components)


def sample_masked(
    name: str,
    model: ModelPatcher | None = None,
    steps: int = 4,
    cfg: float = 2.0,
    batch_size: int = 1,
    mask_range: tuple[int, int] = (48, 80),
    components: Components | None = None,
    masked_value: float = 0.5,
    **extras: object,
) -> torch.Tensor:
    """Sample with a square noise mask and, except on Z-Image, one reference. `extras` are added to both prompts."""
    base_model, clip, vae = components or get_components(name)
    model = model or base_model
    images = torch.rand(batch_size + 1, HEIGHT, WIDTH, 3, generator=torch.Generator().manual_seed(0))
    mask, region = torch.zeros(1, HEIGHT, WIDTH), slice(*mask_range)
    mask[:, region, region], images[1:, region, region] = 1, masked_value
    latent = call_node(stock.SetLatentNoiseMask, samples={"samples": vae.encode(images[1:])}, mask=mask)
    references = [] if name == "z_image" else [vae.encode(images[:1])]
    positive, negative = (
        conditioning_set_values(attach_references(model, encode_text(clip, text), references), extras)
        for text in ("fill it", "")
    )
    sigmas = KSampler(model, steps, "cpu", "euler", "simple", 1).sigmas
    with torch.inference_mode():
        return sample_latent(model, (positive, negative), latent, sigmas, cfg, "euler", 0)
