"""Multi-reference inpainting: one canvas per reference, all of which share one target half."""

import logging

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.utils import repeat_to_batch_size

from ...embeddings.encoding import VIEW_PROMPTS_KEY
from ...families.conditioning import Conditioning, Extras, Latent
from ...imaging.core.geometry import Size
from ...imaging.pipelines.canvas.layout import Layout

SHARED_TARGET_WRAPPER_KEY, PREPARED_PROMPT_KEY = "easel_shared_target", "easel_prepared"


def count_cross_attending_views(positive: Conditioning, layout: Layout) -> int:
    """Return how many canvases attend to each other: all views if `positive` has per-view tokens, otherwise 1.

    Only per-view tokens are trained with attention across references; other prompts do not benefit from it.
    """
    return layout.view_count if any(VIEW_PROMPTS_KEY in extras for _, extras in positive) else 1


def patch_shared_target(model: ModelPatcher, layout: Layout) -> None:
    """Patch `model` to give a target's canvases the first one's right half, and to average their predictions there.

    The first canvas of each target then follows an ordinary trajectory under any sampler, ancestral ones included.
    """
    view_count, view_weights = layout.view_count, layout.is_view_used / layout.is_view_used.sum(1, keepdim=True)

    def average_targets(latents: torch.Tensor) -> torch.Tensor:
        targets = get_target_halves(latents, view_count)
        mean = torch.einsum("tv...,tv->t...", targets, repeat_to_batch_size(view_weights, len(targets)).to(targets))
        return replace_target_halves(latents, mean[:, None], view_count)

    def predict_shared_target(
        executor: WrapperExecutor, network: object, conds: object, x: torch.Tensor, *args: object
    ) -> object:
        x = replace_target_halves(x, get_target_halves(x, view_count)[:, :1], view_count)
        return [average_targets(latents) for latents in executor(network, conds, x, *args)]

    model.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, SHARED_TARGET_WRAPPER_KEY, predict_shared_target)


def get_target_halves(latents: torch.Tensor, view_count: int) -> torch.Tensor:
    """Return a view [T, V, C, h, w / 2] of the right halves of `latents` [T * V, C, h, w], where V is `view_count`."""
    return latents.unflatten(0, (-1, view_count))[..., latents.shape[-1] // 2 :]


def replace_target_halves(latents: torch.Tensor, target: torch.Tensor, view_count: int) -> torch.Tensor:
    """Return a copy of `latents` with `target`, broadcast to [T, `view_count`, C, h, w / 2], in the right halves."""
    latents = latents.clone()
    get_target_halves(latents, view_count).copy_(target)
    return latents


def expand_prompt_to_canvases(prompt: torch.Tensor, extras: Extras, layout: Layout) -> tuple[torch.Tensor, Extras]:
    """Return (`prompt`, `extras`) expanded so that each canvas of `layout` gets its view's or its image's prompt.

    ComfyUI tiles a prompt batch as 0101, which is correct for per-view prompts. Per-image prompts need 0011.
    """
    extras = extras | {PREPARED_PROMPT_KEY: True}
    if (view_prompts := extras.pop(VIEW_PROMPTS_KEY, None)) is not None:
        if len(view_prompts) < layout.view_count:
            raise ValueError(
                f"`tokens` was trained for up to {len(view_prompts)} references, "
                f"and `layout` has {layout.view_count}. Use fewer references, or tokens trained for more."
            )
        token_count = view_prompts.shape[1]
        if prompt[:, :token_count].equal(view_prompts[:1]):
            appended_tokens = prompt[:, token_count:].expand(layout.view_count, -1, -1)
            return torch.cat([view_prompts[: layout.view_count], appended_tokens], 1), extras
        if prompt.any():
            logging.warning("A node has altered the prompt, so every reference is given the first view's tokens.")
    if len(prompt) == layout.image_count > 1:
        image_indices = [image_index for image_index in layout.image_indices for _ in range(layout.view_count)]
        if (pooled := extras.get("pooled_output")) is not None and len(pooled) == len(prompt):
            extras["pooled_output"] = pooled[image_indices]
        return prompt[image_indices], extras
    return prompt, extras


def select_first_views(latent: Latent, layout: Layout) -> Latent:
    """Return the first canvas of each target in `latent`."""
    batch_size, size = len(latent["samples"]), Size(*latent["samples"].shape[-2:])
    if layout.seam_column and size.has_same_aspect_ratio(layout.panel_size):
        return {"samples": latent["samples"]}  # with reference latents, only the targets were sampled
    if batch_size % layout.batch_size:
        raise ValueError(
            f"`latent` has a batch size of {batch_size} but `layout` has {layout.batch_size} canvases. "
            "Connect the latent sampled from that layout."
        )
    return {"samples": latent["samples"][:: layout.view_count]}
