"""In-process node execution that mimics ComfyUI's executor. A job is a dict of a sampler node's inputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import nodes as stock
import torch
from comfy_api.latest import ui

from ..families.conditioning import Latent
from ..families.family import detect_family
from ..imaging.pipelines.canvas.layout import Layout
from ..nodes.fill.canvas import CropRight, StitchCanvas
from ..nodes.fill.prompt import LeftRefillPrompt
from ..nodes.fill.sampling import LeftRefillSampler


def execute_node(node: Any, **inputs: Any) -> Any:
    """Execute `node` and return its raw result. Required widgets missing from `inputs` take their defaults."""
    for name, (input_type, *rest) in node.INPUT_TYPES()["required"].items():
        options = rest[0] if rest else {}
        if "default" in options:
            inputs.setdefault(name, options["default"])
        elif choices := input_type if isinstance(input_type, list) else options.get("options"):
            inputs.setdefault(name, choices[0])
    with torch.inference_mode():
        return getattr(node(), node.FUNCTION)(**inputs)


def call_node(node: Any, **inputs: Any) -> Any:
    """Execute `node` and return its single output, or a tuple of several.

    A last output that duplicates the node's `ui` text, such as a sampler's `report`, is omitted.
    """
    result = execute_node(node, **inputs)
    outputs = getattr(result, "args", result)
    if isinstance(text := getattr(result, "ui", None), ui.PreviewText) and outputs[-1] is text.value:
        outputs = outputs[:-1]
    return outputs[0] if len(outputs) == 1 else outputs


@dataclass(frozen=True)
class Checkpoint:
    """A loaded MODEL, CLIP and VAE, with their default prompt and panel size."""

    model: Any
    clip: Any
    vae: Any
    tokens: str = "none"
    text: str = ""
    panel_size: int = 512

    def build_fill_job(
        self, target: torch.Tensor, mask: torch.Tensor, reference: torch.Tensor | None, **stitch_settings: Any
    ) -> dict[str, Any]:
        """Run Stitch Canvas with `stitch_settings`, and return the linked inputs of LeftRefill Sampler."""
        stitch_settings = {"panel_size": self.panel_size, **stitch_settings}
        canvas, mask, layout, *_ = call_node(
            StitchCanvas, target=target, mask=mask, reference=reference, **stitch_settings
        )
        return {
            "model": self.model,
            "vae": self.vae,
            "canvas": canvas,
            "mask": mask,
            "layout": layout,
        } | self.encode_fill_prompts()

    def build_fill_job_per_target(
        self, targets: torch.Tensor, masks: torch.Tensor, references: torch.Tensor
    ) -> dict[str, Any]:
        """Return one batched job. `references` is [B, H, W, C] or [B, views, H, W, C] for `targets` [B, H, W, C]."""
        scenes = zip(targets.split(1), masks.split(1), references, strict=True)
        return concatenate_jobs(
            self.build_fill_job(target, mask, views.reshape(-1, *views.shape[-3:])) for target, mask, views in scenes
        )

    def encode_fill_prompts(self) -> dict[str, Any]:
        positive, negative = call_node(LeftRefillPrompt, clip=self.clip, tokens=self.tokens, text=self.text)
        references = detect_family(self.model.model.diffusion_model).references
        needs_clip = references.node_name is not None and references.encode_prompts is not None
        return {"positive": positive, "negative": negative} | ({"clip": self.clip} if needs_clip else {})


def concatenate_jobs(jobs: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate `jobs` into one batch with per-target references, which a single Stitch Canvas cannot build."""
    jobs = list(jobs)
    layout = Layout(tuple(target for job in jobs for target in job["layout"].targets))
    return jobs[0] | {"layout": layout} | {name: torch.cat([job[name] for job in jobs]) for name in ("canvas", "mask")}


def decode_and_crop(job: dict[str, Any], latent: Latent) -> Any:
    return call_node(
        CropRight, canvas=call_node(stock.VAEDecode, vae=job["vae"], samples=latent), layout=job["layout"]
    )[0]


def run_fill(job: dict[str, Any], **sampler_settings: Any) -> Any:
    """Run LeftRefill Sampler, VAE Decode and Crop Right, and return the filled targets [B, H, W, C]."""
    return decode_and_crop(job, call_node(LeftRefillSampler, **{**job, **sampler_settings}))
