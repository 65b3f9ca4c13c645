"""Frame selection and spatial transforms that keep a conditioning's masks, hints and areas aligned with the latent."""

import copy
from dataclasses import replace

import torch
from comfy.controlnet import ControlBase
from comfy.utils import common_upscale

from ...families.conditioning import H3_REFERENCES_KEY, REFERENCE_LATENTS_KEY, Extras
from ...imaging.core.geometry import Box, Size
from ...imaging.core.masks import find_bounding_box
from .transforms import Transform

SPATIAL_KEYS = ("concat_latent_image", "concat_mask", "noise_concat", "mask")
PER_FRAME_KEYS = (*SPATIAL_KEYS, "cross_attn", "pooled_output")
BATCH_LIST_KEYS = (REFERENCE_LATENTS_KEY, "vace_frames", "vace_mask")  # each value is a list of batches
UNTRANSFORMABLE_INPUTS = {"gligen": "GLIGEN's boxes", "vace_frames": "VACE's frames"}
PLACEMENT_KEYS = (
    "area",
    "mask",
    "mask_strength",
    "strength",
    "timestep_start",
    "timestep_end",
    "control",
    "hooks",
    "uuid",
)


def restore_raw_prompts(prompts: list[Extras], original_prompts: list[Extras]) -> list[Extras]:
    """Give each entry that ComfyUI appended to `original_prompts` the raw prompt that matches its encoded one.

    ComfyUI copies a positive area to the negative, and the reverse, and replaces only the copy's encoded prompt.
    Re-encoding the copy would revert that replacement.
    """
    restored = prompts[: len(original_prompts)]
    for area_copy in prompts[len(original_prompts) :]:
        original = next(extras for extras in restored if extras["model_conds"] == area_copy["model_conds"])
        restored.append(area_copy | {key: value for key, value in original.items() if key not in PLACEMENT_KEYS})
    return restored


def transform_extras(
    extras: Extras, frames: range, transform: Transform, latent: torch.Tensor, control_copies: dict[int, ControlBase]
) -> Extras:
    """Return one prompt's `extras`, sliced to `frames` and transformed. `latent` is those frames, transformed.

    Prompts that shared a ControlNet share its entry in `control_copies`, so that ComfyUI still batches them.
    """
    extras = dict(extras)
    for key in PER_FRAME_KEYS:
        if extras.get(key) is not None:
            values = extras[key][None] if key == "concat_mask" and extras[key].ndim == 2 else extras[key]
            values = select_frames(values, frames)
            extras[key] = resize_and_transform(values, transform) if key in SPATIAL_KEYS else values
    extras |= {
        key: [select_frames(batch, frames) for batch in extras[key]] for key in BATCH_LIST_KEYS if extras.get(key)
    }
    if (control := extras.get("control")) is not None:
        if id(control) not in control_copies:
            control_copies[id(control)] = transform_controlnet(control, frames, transform)
        extras["control"] = control_copies[id(control)]
    if not transform.is_identity:
        for key in UNTRANSFORMABLE_INPUTS.keys() & extras.keys():
            raise ValueError(
                f"The conditioning has {UNTRANSFORMABLE_INPUTS[key]}, which cannot be transformed with the latent. "
                "Set `transform` to `none`."
            )
        if extras.get(REFERENCE_LATENTS_KEY):
            extras[REFERENCE_LATENTS_KEY] = [
                transform_reference_latent(reference, transform) for reference in extras[REFERENCE_LATENTS_KEY]
            ]
        if extras.get(H3_REFERENCES_KEY):
            extras[H3_REFERENCES_KEY] = [
                transform_h3_reference(entry, transform) for entry in extras[H3_REFERENCES_KEY]
            ]
        if "area" in extras:
            transform_area(extras, transform, latent)
    return extras


def select_frames(batch: torch.Tensor, frames: range) -> torch.Tensor:
    """Index `batch` by `frames`. As in ComfyUI, a batch that is shorter than the latent's repeats."""
    return batch if len(batch) == 1 else batch[[frame % len(batch) for frame in frames]]


def resize_and_transform(
    values: torch.Tensor, transform: Transform, scale: int | None = None, interpolation: str = "bilinear"
) -> torch.Tensor:
    """Resize `values` [..., H, W] to `scale` times the latent's size as ComfyUI would, then apply `transform`."""
    if transform.is_identity:
        return values
    height, width = (length * (scale or max(1, values.shape[-1] // transform.size.width)) for length in transform.size)
    if values.shape[-2:] != (height, width):
        planes = common_upscale(values.reshape(-1, 1, *values.shape[-2:]), width, height, interpolation, "center")
        values = planes.reshape(*values.shape[:-2], height, width)
    return transform.apply(values)


def transform_reference_latent(reference: torch.Tensor, transform: Transform) -> torch.Tensor:
    """Apply `transform`, without its shuffle if `reference` has another size and so no corresponding patches."""
    has_same_size = Size(*reference.shape[-2:]) == transform.size
    return (transform if has_same_size else replace(transform, shuffle_seed=None)).apply(reference)


def transform_h3_reference(reference: Extras, transform: Transform) -> Extras:
    latent = transform_reference_latent(reference["latent"], transform)
    return reference | {"latent": latent, "latent_h": latent.shape[-2], "latent_w": latent.shape[-1]}


def transform_controlnet(control: ControlBase, frames: range, transform: Transform) -> ControlBase:
    """Return a copy of the ControlNet chain `control` whose hints are sliced to `frames` and transformed."""
    # A shallow copy stays prepared for this run and needs no cleanup. `control.copy()` would reload a Control-LoRA.
    control = copy.copy(control)
    scale = control.compression_ratio * (1 if control.vae is None else control.vae.spacial_compression_encode())
    control.cond_hint = None
    control.cond_hint_original, *control.extra_concat_orig = (
        resize_and_transform(select_frames(hint, frames), transform, scale, control.upscale_algorithm)
        for hint in (control.cond_hint_original, *control.extra_concat_orig)
    )
    if control.previous_controlnet is not None:
        control.previous_controlnet = transform_controlnet(control.previous_controlnet, frames, transform)
    clones = control.multigpu_clones  # each additional GPU has a clone with a separate hint
    control.multigpu_clones = {
        device: transform_controlnet(clone, frames, transform) for device, clone in clones.items()
    }
    return control


def transform_area(extras: Extras, transform: Transform, latent: torch.Tensor) -> None:
    """Transform `extras["area"]`, which is (*extents, *offsets) in latent pixels, in place.

    A shuffled area is not rectangular, so it becomes a bounding box and a mask.
    """
    axis_count = len(extras["area"]) // 2
    extents, offsets = extras["area"][:axis_count], extras["area"][axis_count:]
    (height, width), (top, left) = extents[-2:], offsets[-2:]
    area_mask = torch.zeros(transform.size)
    area_mask[top : top + height, left : left + width] = 1
    area_mask = transform.apply(area_mask)
    box = find_bounding_box(area_mask.numpy()) or Box.from_size(Size(*area_mask.shape))
    extras["area"] = (*extents[:-2], *box.size, *offsets[:-2], box.top, box.left)
    if not area_mask[box.slices].all():
        extras["mask"] = area_mask.to(latent.device).expand(1, *latent.shape[2:]) * extras.get("mask", 1)
