"""Restriction of ControlNets to the target half of a canvas whose reference half has no hint.

A constant hint still conditions the model: a depth ControlNet reads it as 'far away', and an edge ControlNet as
'smooth'.
"""

import math

import torch
from comfy.controlnet import ControlBase
from comfy.utils import repeat_to_batch_size
from einops import rearrange

from ...families.conditioning import Extras
from ...imaging.core.geometry import Size
from ...imaging.pipelines.canvas.layout import Layout

Residuals = dict[str, list[torch.Tensor | None]]


def restrict_controlnets_to_target(all_extras: list[Extras], layout: Layout, uses_reference_latents: bool) -> None:
    """Replace each ControlNet in `all_extras`, in place, with a copy that is restricted to the target.

    Conditionings that shared a ControlNet share its copy, so ComfyUI still batches them.
    """
    copies: dict[int, ControlBase] = {}
    for extras in all_extras:
        if (control := extras.get("control")) is not None:
            if id(control) not in copies:
                copies[id(control)] = (crop_hints_to_target if uses_reference_latents else mask_blank_reference_hints)(
                    control, layout
                )
            extras["control"] = copies[id(control)]


def check_hint_aspect_ratio(hint_size: Size, canvas_size: Size) -> None:
    if not hint_size.has_same_aspect_ratio(canvas_size):
        raise ValueError(
            f"A ControlNet's hint is {hint_size} but the canvas is {canvas_size}, "
            "so it would be cropped and misaligned. Pass the hint through Stitch Hint first."
        )


def crop_hints_to_target(control: ControlBase, layout: Layout) -> ControlBase:
    """Return a copy of the `control` chain with canvas hints cropped to the target panel, which is sampled alone."""

    def crop_right_half(hint: torch.Tensor) -> torch.Tensor:
        if (hint_size := Size(*hint.shape[-2:])).has_same_aspect_ratio(layout.panel_size):
            return hint
        check_hint_aspect_ratio(hint_size, layout.canvas_size)
        return hint[:: layout.view_count, ..., hint_size.width // 2 :]

    control_copy = control.copy()
    if control.previous_controlnet is not None:
        control_copy.set_previous_controlnet(crop_hints_to_target(control.previous_controlnet, layout))
    control_copy.cond_hint_original = crop_right_half(control.cond_hint_original)
    control_copy.extra_concat_orig = [crop_right_half(mask) for mask in control.extra_concat_orig]
    return control_copy


def mask_blank_reference_hints(control: ControlBase, layout: Layout) -> ControlBase:
    """Return a copy of the `control` chain whose left-half residuals are zero where that half's hint is constant."""
    hint, canvas_size = control.cond_hint_original, layout.canvas_size
    check_hint_aspect_ratio(hint_size := Size(*hint.shape[-2:]), canvas_size)
    control_copy = control.copy()
    if control.previous_controlnet is not None:
        control_copy.set_previous_controlnet(mask_blank_reference_hints(control.previous_controlnet, layout))
    left_hint = hint[..., : hint_size.width // 2]
    is_blank = left_hint.amin((1, 2, 3), keepdim=True) == left_hint.amax((1, 2, 3), keepdim=True)
    return (
        zero_left_residuals(control_copy, is_blank, canvas_size)
        if layout.seam_column and is_blank.any()
        else control_copy
    )


def zero_left_residuals(control: ControlBase, is_blank: torch.Tensor, canvas_size: Size) -> ControlBase:
    """Patch `control` in place to zero its left-half residuals in the batch items where `is_blank` [B, 1, 1, 1].

    The copies that ComfyUI makes for additional GPUs are patched too.
    """
    original_merge, original_copy = control.control_merge, control.copy

    def merge_right_half(
        raw_residuals: Residuals, previous_residuals: Residuals | None, output_dtype: torch.dtype | None
    ) -> Residuals:
        scaled_residuals = original_merge(raw_residuals, None, output_dtype)
        residuals = [residual for stage in scaled_residuals.values() for residual in stage if residual is not None]
        is_blank_item = repeat_to_batch_size(is_blank, len(residuals[0])).to(residuals[0].device)
        for residual in residuals:
            get_left_half(residual, canvas_size).masked_fill_(is_blank_item, 0)
        return ControlBase().control_merge(scaled_residuals, previous_residuals, None)

    control.control_merge, control.copy = (
        merge_right_half,
        lambda: zero_left_residuals(original_copy(), is_blank, canvas_size),
    )
    return control


def get_left_half(residual: torch.Tensor, canvas_size: Size) -> torch.Tensor:
    """Return a view of the left half of `residual`: U-Net features [B, C, H, W] or transformer tokens [B, H * W, C]."""
    if residual.ndim == 3:
        width = round(math.sqrt(residual.shape[1] * canvas_size.width / canvas_size.height))
        residual = rearrange(residual, "b (h w) c -> b c h w", w=width)
    return residual[..., : residual.shape[-1] // 2]
