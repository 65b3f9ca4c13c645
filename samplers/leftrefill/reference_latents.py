"""Inpainting with reference latents: the target panel is sampled without a canvas, under a noise mask."""

from dataclasses import replace
from functools import partial

import torch
from comfy.model_patcher import ModelPatcher

from ...families.conditioning import REFERENCE_LATENTS_KEY, Conditioning
from ...families.family import UNKNOWN, can_take_references, detect_family, get_network_preset
from ...families.inpainting import InpaintingInputs, encode_images
from ...families.reference_checks import check_prompt_references, check_reference_count
from ...families.support import build_unsupported_error, check_image_model
from ...imaging.core.geometry import Size
from ...imaging.pipelines.canvas.layout import Layout
from .job import ConditioningMode, RefillJob
from .reference_prompts import (
    check_first_reference_size,
    encode_prompts_with_images,
    requires_complete_prompts,
)


def should_use_reference_latents(model: ModelPatcher, positive: Conditioning, show: ConditioningMode) -> bool:
    """Return whether `model` receives reference latents instead of the canvas. Raise if it cannot honor `show`."""
    network = model.model.diffusion_model
    if show == "auto":
        # Only the reference latents on the prompt distinguish Kontext from Flux dev.
        prefers_references = detect_family(network).uses_references_by_default or has_reference_latents(positive)
        return prefers_references and can_take_references(network)
    if show != "canvas" and detect_family(network) is UNKNOWN:
        raise build_unsupported_error(model, f"is unknown to Easel, which cannot give it `show` `{show}`.")
    if show != "canvas" and not can_take_references(network):
        raise ValueError(
            f"`show` is `{show}`, which needs Flux.2, Klein, Kontext or Qwen, or another editing model. This model "
            f"({type(network).__name__}) cannot take reference latents, as Flux Fill, Z-Image and U-Nets cannot. "
            "Set `show` to `auto`."
        )
    return show != "canvas"


def check_canvas_support(model: ModelPatcher, layout: Layout, show: ConditioningMode) -> None:
    """Raise if `model` cannot sample `layout`.

    An unknown model may not interpret a side-by-side canvas, so it receives one only when `show` is `canvas`.
    """
    if show == "auto" and layout.seam_column and detect_family(model.model.diffusion_model) is UNKNOWN:
        raise build_unsupported_error(
            model,
            "is unknown to Easel, which cannot give it references. "
            "`show` `canvas` puts them beside the target, if the model was trained for that.",
        )
    check_image_model(model)


def has_reference_latents(prompt: Conditioning) -> bool:
    return any(REFERENCE_LATENTS_KEY in extras for _, extras in prompt)


def should_include_target(positive: Conditioning, layout: Layout, show: ConditioningMode) -> bool:
    """Return whether the target is passed as the first reference latent.

    An edit model generates a version of its first image. When `show` is `auto`, the target takes that position if there
    is no reference, or if the first one is a cutout or has a region.
    """
    if show != "auto" or has_reference_latents(positive):
        return show == "target and references"
    return any(not target.views or target.views[0].reference.region is not None for target in layout.targets)


def build_target_only_layout(layout: Layout) -> Layout:
    """Return `layout` without reference panels: one batch item per target."""
    return Layout(tuple(replace(target, views=(), is_view_used=()) for target in layout.targets))


def get_reference_images(canvases: torch.Tensor, layout: Layout, include_target: bool) -> list[torch.Tensor]:
    """Return each reference of `canvases` [B, H, W, 3] as a batch with one item per target.

    The references keep the panel's size, so the tokens of a registered reference align with the target's.
    """
    view_count, seam_column = layout.view_count, layout.seam_column
    references = [canvases[index::view_count, :, :seam_column] for index in range(view_count) if seam_column]
    return [canvases[::view_count, :, seam_column:], *references] if include_target else references


def attach_references(
    job: RefillJob, inpainting: InpaintingInputs, images: list[torch.Tensor]
) -> tuple[tuple[Conditioning, Conditioning], InpaintingInputs]:
    """Return (prompts, inpainting inputs) that together give `job.model` the reference `images` in its own format."""
    network, prompts = job.model.model.diffusion_model, (job.positive, job.negative)
    family = detect_family(network)
    inpainting = replace(inpainting, guidance=get_network_preset(network).guidance)
    if (encoded_prompts := encode_prompts_with_images(family, job.clip, job.vae, prompts, images)) is not None:
        return encoded_prompts, replace(inpainting, check_extras=partial(check_reference_count, family, len(images)))
    if not requires_complete_prompts(family, prompts, len(images)):
        references = tuple(encode_images(job.vae, batch) for batch in images)
        return prompts, replace(inpainting, references=references, reference_method=family.references.default_method)

    # A prompt that omits a reference cannot be told from one that omits the target, so `auto` requires the target.
    includes_target = job.show != "references"
    image_count = len(job.layout.targets[0].views) + includes_target
    check_extras = partial(check_prompt_references, family, image_count)
    for _, extras in job.positive:
        check_extras(extras)
    if image_count and len(job.layout.targets) > 1:
        raise ValueError(
            f"`layout` has {len(job.layout.targets)} crops, and {family.references.node_name} encodes one prompt. "
            "Give Stitch Canvas one target and turn on its `one_crop`, or take both prompts from LeftRefill Prompt and "
            "connect this node's `clip`."
        )
    if includes_target:
        check_first_reference_size(family, job.positive, Size(*inpainting.latent["samples"].shape[-2:]))
    return prompts, replace(inpainting, check_extras=check_extras)
