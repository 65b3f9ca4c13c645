"""FreeInv inversion and editing through the real nodes."""

from collections.abc import Sequence
from typing import Any

import nodes as stock
import torch

from ..nodes.edit.editing import EditPrompts, FreeInvKSampler
from ..nodes.edit.inversion import FreeInvInvert
from ..samplers.freeinv.prompt_alignment import COLOR_ONLY_KEY, get_color_only_flag
from .calls import Checkpoint, call_node

INVERSION_INPUTS = ("steps", "strength", "solver", "transform", "seed", "branches", "others", "vae")
RECONSTRUCTION_SETTINGS = {"cfg": 1.0, "editor": "none", "preserve": 0.0}


def build_edit_job(checkpoint: Checkpoint, images: torch.Tensor, source_text: str, edited_text: str) -> dict[str, Any]:
    """Return the linked inputs of FreeInv Invert and FreeInv KSampler for `images` [B, H, W, C]."""
    prompts = call_node(EditPrompts, clip=checkpoint.clip, source_text=source_text, edited_text=edited_text)
    return {
        "model": checkpoint.model,
        "latent": call_node(stock.VAEEncode, vae=checkpoint.vae, pixels=images),
        "negative": call_node(stock.CLIPTextEncode, clip=checkpoint.clip, text=""),
        **dict(zip(("source", "positive"), prompts, strict=True)),
    }


def concatenate_edit_jobs(jobs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate `jobs` into one batch with a prompt per image.

    Token ids are dropped, and the color-only flag is set only if all jobs set it.
    """
    prompts = {
        input_name: [[torch.cat([job[input_name][0][0] for job in jobs]), {}]] for input_name in ("source", "positive")
    }
    prompts["positive"][0][1] = {COLOR_ONLY_KEY: get_color_only_flag([job["positive"][0] for job in jobs])}
    return jobs[0] | prompts | {"latent": {"samples": torch.cat([job["latent"]["samples"] for job in jobs])}}


def run_inversion(job: dict[str, Any], **settings: Any) -> Any:
    inputs = job | settings
    input_names = ("model", "latent", "source", *INVERSION_INPUTS)
    return call_node(FreeInvInvert, **{name: value for name, value in inputs.items() if name in input_names})


def run_edit(job: dict[str, Any], **settings: Any) -> Any:
    """Invert and sample, and return FreeInv KSampler's outputs. `settings` are widgets of either node."""
    inputs = job | settings
    sampler_inputs = {
        name: value for name, value in inputs.items() if name not in ("latent", "source", *INVERSION_INPUTS)
    }
    return call_node(FreeInvKSampler, inversion=run_inversion(inputs), **sampler_inputs)


def sample_latent_and_region(job: dict[str, Any], **settings: Any) -> Any:
    return run_edit(job, **settings)[:2]


def sample_edited_latent(job: dict[str, Any], **settings: Any) -> Any:
    return sample_latent_and_region(job, **settings)[0]["samples"]


def reconstruct_latent(model: Any, latent: torch.Tensor, prompt: Any, **settings: Any) -> Any:
    """Invert `latent` and reconstruct it from the inverted latent alone, without the recorded trajectory."""
    job = {"model": model, "latent": {"samples": latent}, "source": prompt, "positive": prompt, "negative": prompt}
    return sample_edited_latent(job, **{"strength": 1.0} | RECONSTRUCTION_SETTINGS | settings)


def decode_latent(checkpoint: Checkpoint, latent: torch.Tensor) -> Any:
    return call_node(stock.VAEDecode, vae=checkpoint.vae, samples={"samples": latent})
