"""Paste Edit: the originals at their own resolution, with only the change that an editing model made."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from ...core.batches import copy_images, get_batch_item, map_frames_to_latents
from ...core.conversion import to_array, to_rgb_array
from ...core.dynamic_range import ToneCurve, find_peak, is_unclipped, restore_highlights
from ...core.geometry import Box, get_size
from ...core.mask_inputs import parse_masks, parse_optional_masks, validate_mask_shape
from ...core.masks import MASK_THRESHOLD, InpaintRegion, build_inpaint_region
from ...core.opencv import cv2
from ...core.progress import track_progress
from ...core.resize import resize_mask_any
from ...core.types import Array, BoolMask
from ...core.validation import validate_batch_size, validate_originals_and_results
from ...core.warp import upsample_box
from ...photometric.color_correction import has_mean_color_shift
from ...registration.aligned_pair import AlignedPair, align_pair, build_aligned_pair
from ...registration.scene_matching import is_same_scene
from .compositing import composite_edit
from .edit_mask import EditMask, estimate_edit_mask
from .recoloring import recolor_object

DEFAULT_BLEND = 4
MAX_CONCURRENT_PIXELS = 10**7  # over the frames that are pasted in parallel; bounds the working memory


class Frame(NamedTuple):
    """One item of the batch. Only `image` and `weight` are written."""

    name: str  # for error messages
    image: Array  # [H, W, 3 or 4], initially a copy of the original
    weight: Array  # [H, W], the blend weight of the result, initially 0
    result: Array  # RGB, at any size
    region: Array | None  # the area that the sampler could change, in the coordinates of `result`
    user_region: InpaintRegion | None  # the user's mask with its blend band, in the coordinates of `image`


def paste_edit(
    originals: torch.Tensor,
    results: torch.Tensor,
    regions: torch.Tensor | None,
    masks: torch.Tensor | None,
    blend: int,
    is_recolor: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the edited [B, H, W, C] images and their [B, H, W] blend weights. Frames are pasted independently.

    `blend` is the width in pixels of the band outside `masks`. `is_recolor` says that only an object's color changed.
    """
    originals, results = validate_originals_and_results(originals, results)
    frame_regions = map_regions_to_frames(regions, results)
    frame_masks = map_masks_to_frames(masks, originals, len(results))
    images = copy_images(to_array(originals), len(results))
    weights = np.zeros(images.shape[:3], np.float32)  # takes no memory until it is written

    def paste_item(index: int) -> None:
        region, mask = frame_regions[index], frame_masks[index]
        if all(limit is None or limit.max() > MASK_THRESHOLD for limit in (region, mask)):
            name = "`result`" if len(results) == 1 else f"Image {index + 1} of `result`"
            user_region = None if mask is None else build_inpaint_region(mask, get_size(images[index]), 0, blend)
            frame = Frame(
                name, images[index], weights[index], to_rgb_array(to_array(results[index])), region, user_region
            )
            paste_in_full_range(frame, is_recolor)

    worker_count = min(torch.get_num_threads(), max(MAX_CONCURRENT_PIXELS // weights[0].size, 1), len(results))
    pool = ThreadPoolExecutor(worker_count)
    try:
        # Only this thread can be cancelled within a frame, so a large frame is pasted here.
        completions = (pool.map if worker_count > 1 else map)(paste_item, range(len(results)))
        for _ in track_progress(results):
            next(completions)
    finally:
        pool.shutdown(cancel_futures=True)
    return torch.from_numpy(images), torch.from_numpy(weights)


def map_regions_to_frames(regions: torch.Tensor | None, results: torch.Tensor) -> list[Array | None]:
    """Validate `regions`, and return one for each of `results`. A video's latent has fewer frames than the video."""
    if regions is None:
        return [None] * len(results)
    regions, frame_count = parse_masks(regions, "region"), len(results)
    if len(regions) > frame_count or (frame_count - 1) % max(1, len(regions) - 1):
        raise ValueError(
            f"`result` has {frame_count} images but `region` has {len(regions)}. "
            "Connect the region of the FreeInv KSampler that made the result."
        )
    validate_mask_shape(regions, results[:1], "region", "result")
    return [to_array(regions[index]) for index in map_frames_to_latents(frame_count, len(regions))]


def map_masks_to_frames(masks: torch.Tensor | None, originals: torch.Tensor, frame_count: int) -> list[Array | None]:
    """Validate `masks`, and return one for each frame. A batch that is entirely empty counts as unconnected."""
    if (masks := parse_optional_masks(masks, "mask")) is None:
        return [None] * frame_count
    arrays = to_array(validate_mask_shape(masks, originals[:1], "mask", "original"))
    validate_batch_size("mask", len(masks), "result", frame_count)
    return [get_batch_item(arrays, index) for index in range(frame_count)]


def paste_in_full_range(frame: Frame, is_recolor: bool) -> None:
    """Apply `paste_frame`, which works on [0, 1], preserving values above 1 whether or not the model clipped them."""
    if is_unclipped(frame.result):
        paste_tone_mapped(frame, is_recolor)
    elif find_peak(frame.image) > 1:
        paste_with_highlight_recovery(frame, is_recolor)
    else:
        paste_frame(frame, is_recolor)


def paste_tone_mapped(frame: Frame, is_recolor: bool) -> None:
    """Paste an unclipped result, with both images under one invertible tone curve."""
    curve, original = ToneCurve(find_peak(frame.image, frame.result)), frame.image.copy()
    frame.image[...] = curve.compress(original)
    paste_frame(frame._replace(result=curve.compress(frame.result)), is_recolor)
    curve.expand(frame.image, original)


def paste_with_highlight_recovery(frame: Frame, is_recolor: bool) -> None:
    """Paste a clipped result into the clipped original, and then restore the original's values above 1."""
    original, size = frame.image.copy(), get_size(frame.image)
    np.minimum(original, 1, out=frame.image)
    if (detail_weight := paste_frame(frame, is_recolor)) is not None:
        detail_weight = upsample_box(detail_weight, size, Box.from_size(size))
    restore_highlights(frame.image[..., :3], original[..., :3], detail_weight)
    cv2.copyTo(original, (frame.weight == 0).view(np.uint8), frame.image)


def paste_frame(frame: Frame, is_recolor: bool) -> Array | None:
    """Write `frame.image` and `frame.weight`, and return the detail weight of `composite_edit`."""
    return paste_masked_edit(frame, frame.user_region) if frame.user_region else paste_detected_edit(frame, is_recolor)


def paste_detected_edit(frame: Frame, is_recolor: bool) -> Array | None:
    """Paste the change that is detected in `frame.region`, or all of that region if the images do not match."""
    pair = align_pair(frame.image, frame.result)
    is_related, max_weight = check_same_scene(frame, pair), align_region(frame.region, pair)
    edit_mask = estimate_edit_mask(pair, max_weight) if is_related else EditMask(max_weight, is_global=True)
    if frame.region is None and not edit_mask.weight.any():
        pair, edit_mask = reinterpret_drift_as_edit(frame, pair)
    if is_recolor and not edit_mask.is_global and recolor_object(frame.image, frame.weight, pair, edit_mask):
        return None
    for box in edit_mask.compute_component_boxes(size := get_size(frame.image)):
        frame.weight[box.slices] = upsample_box(edit_mask.weight, size, box)
    return composite_edit(frame.image, frame.weight, frame.result, pair, edit_mask)


def paste_masked_edit(frame: Frame, masked: InpaintRegion) -> Array | None:
    """Paste all of the user's mask, unless `frame.region` is given and nothing changed in their intersection."""
    frame.weight[masked.box.slices] = masked.weight
    pair = align_pair(frame.image, frame.result, frame.weight)
    user_mask = resize_mask_any(frame.weight, pair.size)
    needs_change = check_same_scene(frame, pair, user_mask) and frame.region is not None
    if needs_change and not estimate_edit_mask(pair, align_region(frame.region, pair) * user_mask).weight.any():
        frame.weight[masked.box.slices] = 0
        return None
    edit_mask = EditMask(user_mask.astype(np.float32), is_user_mask=True)
    return composite_edit(frame.image, frame.weight, frame.result, pair, edit_mask)


def check_same_scene(frame: Frame, pair: AlignedPair, ignored_mask: BoolMask | None = None) -> bool:
    """Return `is_same_scene`, and raise if it is false and there is no `frame.region` to locate the edit."""
    if not (is_related := is_same_scene(pair, ignored_mask)) and frame.region is None:
        raise ValueError(
            f"{frame.name} has nothing in common with `original`, so there is no edit to paste. Connect the image that "
            "the editing model was given. If the model generated a new image, save that without Paste Edit."
        )
    return is_related


def align_region(region: Array | None, pair: AlignedPair) -> Array:
    """Return the maximum blend weight at `pair.size`: `region` warped to the original, or 1 everywhere without one."""
    if region is None:
        return np.ones(pair.size, np.float32)
    return pair.registration.warp_to_original((region > MASK_THRESHOLD).astype(np.float32), pair.size)


def reinterpret_drift_as_edit(frame: Frame, pair: AlignedPair) -> tuple[AlignedPair, EditMask]:
    """For a result that differs by drift alone, take a color shift or translation beyond any model's as the edit."""
    if has_mean_color_shift(pair.original, pair.result, pair.overlap_mask):
        return pair, EditMask(np.ones(pair.size, np.float32), is_global=True)
    if (registration := pair.registration.discard_translation()) is None:
        return pair, EditMask(np.zeros(pair.size, np.float32))
    pair = build_aligned_pair(registration, frame.image, frame.result)
    return pair, estimate_edit_mask(pair, np.ones(pair.size, np.float32))
