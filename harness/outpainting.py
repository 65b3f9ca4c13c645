"""Outpainting around a subject through the real nodes, with and without IPM."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import nodes as stock
import torch
from comfy_extras.nodes_custom_sampler import SamplerCustomAdvanced

from ..families.presets import SamplerSettings
from ..nodes.ipm import IPMInitLatent
from ..nodes.train.ipm import TrainIPM
from ..samplers.ipm.outpainting import Outpainting
from ..samplers.ipm.request import resolve_scene_settings
from ..training.images import read_image_dataset
from .calls import Checkpoint, call_node
from .images import to_pil_image
from .miniature.products import make_training_example

SHARED_SETTINGS = ("seed", "steps", "cfg", "sampler_name", "scheduler")


def build_outpainting_job(
    checkpoint: Checkpoint, canvas: torch.Tensor, mask: torch.Tensor, *texts: str
) -> dict[str, Any]:
    """Return the linked inputs of IPM Init Latent. `texts` holds one prompt for the batch, or one per canvas."""
    negative, *prompts = (call_node(stock.CLIPTextEncode, clip=checkpoint.clip, text=text) for text in ("", *texts))
    positive = [[torch.cat([prompt[0][0] for prompt in prompts]), prompts[0][0][1]]]
    inputs = {"model": checkpoint.model, "vae": checkpoint.vae, "positive": positive, "negative": negative}
    return inputs | {"image": canvas, "mask": mask}


def sample_with_ipm(job: dict[str, Any], **settings: Any) -> Any:
    _, _, noise, sigmas, latent, _, guider, sampler = call_node(IPMInitLatent, **job | settings)
    inputs = {"noise": noise, "guider": guider, "sampler": sampler, "sigmas": sigmas, "latent_image": latent}
    return call_node(SamplerCustomAdvanced, **inputs)[0]["samples"]


def sample_without_ipm(job: dict[str, Any], initial_image: torch.Tensor | None = None, **settings: Any) -> Any:
    """Run KSampler with IPM Init Latent's default settings, starting from `initial_image` if it is given.

    This baseline omits the second VAE encode that InpaintModelConditioning performs.
    """
    widgets = IPMInitLatent.INPUT_TYPES()["required"]
    settings = {name: widgets[name][1]["default"] for name in SHARED_SETTINGS} | {"denoise": 1.0} | settings
    settings = asdict(resolve_scene_settings(job["model"], SamplerSettings(**settings)))
    with torch.inference_mode():
        outpainting = Outpainting.from_canvas(
            job["model"], job["vae"], (job["positive"], job["negative"]), job["image"], job["mask"]
        )
    latent = outpainting.inpainting.latent
    if initial_image is not None:
        latent = latent | call_node(stock.VAEEncode, vae=job["vae"], pixels=initial_image)
    prompts = dict(zip(("positive", "negative"), outpainting.inpainting_prompts, strict=True))
    return call_node(stock.KSampler, model=job["model"], latent_image=latent, **prompts, **settings)["samples"]


def write_training_dataset(directory: Path, image_count: int) -> Path:
    """Write `image_count` miniature scenes to `directory`, each with mask and caption sidecar files."""
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(image_count):
        image, mask, caption = make_training_example(seed)
        to_pil_image(image).save(directory / f"scene{seed}.png")
        to_pil_image(mask).save(directory / f"scene{seed}.mask.png")
        (directory / f"scene{seed}.txt").write_text(caption, encoding="utf-8")
    return directory


def run_ipm_training(checkpoint: Checkpoint, directory: Path, **settings: Any) -> Any:
    """Return Train IPM's outputs. `min_area` is lowered because the miniature's subjects cover about 5% of an image."""
    inputs = {
        "model": checkpoint.model,
        "clip": checkpoint.clip,
        "vae": checkpoint.vae,
        "pictures": read_image_dataset(directory),
    }
    return call_node(TrainIPM, **inputs | {"size": checkpoint.panel_size, "min_area": 0.02} | settings)
