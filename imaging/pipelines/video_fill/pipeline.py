"""The entry point of Clip Fill."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from ...core.compositing import blend_fill
from ...core.conversion import to_array
from ...core.dynamic_range import ToneCurve, find_peak
from ...core.geometry import Box, Size
from ...core.mask_inputs import parse_masks_for_images
from ...core.masked_image import MaskedImage
from ...core.masks import find_bounding_box
from ...core.progress import track_progress
from ...core.types import Array, BoolMask
from ...core.validation import validate_batch_size, validate_images
from ...core.warp import MAX_WARP_SIDE_LENGTH
from ...registration.features import FeatureMatcher
from .frame_reader import FrameReader
from .fusion import fuse_window
from .mask_preparation import prepare_masks
from .masked_video import MaskedVideo
from .plate_renderer import PlateRenderer
from .propagation import Propagator
from .references import RegisteredReferences, register_references
from .report import FrameStatistics, format_report
from .tracking import Shot, detect_shots
from .windows import Window

type FrameFills = dict[Box, tuple[Window, Array, BoolMask]]  # by region box: its window, RGB and low-confidence mask


def validate_inputs(frames: torch.Tensor, masks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    frames = validate_images(frames, "frames")
    if max(size := Size.from_image(frames)) > MAX_WARP_SIDE_LENGTH:
        raise ValueError(
            f"`frames` is {size}, past the limit of {MAX_WARP_SIDE_LENGTH} pixels a side. Crop it or scale it down."
        )
    masks = parse_masks_for_images(masks, frames, "mask", "frames")
    validate_batch_size("mask", len(masks), "frames", len(frames))
    return frames, masks


def fit_tone_curve(frames: torch.Tensor, references: Sequence[MaskedImage]) -> ToneCurve:
    return ToneCurve(max(map(find_peak, chain(map(to_array, frames), (reference.pixels for reference in references)))))


def validate_has_sources(video: MaskedVideo, grow: int) -> None:
    if not any(video.build_proxy(index).valid_mask.any() for index in range(len(video.reader))):
        raise ValueError(
            f"`mask` covers every frame with `grow`={grow}, so nothing is left to fill from. "
            "Paint only what is to be removed, or invert the mask."
        )


def validate_registrations(shot_references: Sequence[RegisteredReferences]) -> None:
    for number, registrations in enumerate(zip(*shot_references, strict=True), 1):
        if not any(registrations):
            raise ValueError(
                f"Image {number} of `reference` matches no shot of the clip. Use a painted frame of this clip, "
                "or a clean plate taken from about where the camera stood."
            )


def fill_shot(video: MaskedVideo, shot: Shot, references: RegisteredReferences) -> Iterator[FrameFills]:
    """Yield the fills of each frame of `shot`, in order and in bounded memory."""
    plates = PlateRenderer(video, shot, references)
    for index, windows in zip(shot.span, Propagator(video, shot).iterate_frames(), strict=True):
        fills: FrameFills = {}
        for window, propagated in windows:
            # Motion uncovers a thin hole within a few frames, and interpolation covers it if nothing moves.
            plate = plates.render_window(index, window) if any(references) or not window.is_thin else None
            fills[window.region.box] = window, *fuse_window(window, propagated, plate)
        yield fills


def composite_frame(
    video: MaskedVideo, index: int, fills: FrameFills, frame: torch.Tensor, unsure_mask: Array
) -> FrameStatistics:
    """Blend `fills` into `frame`, a copy of frame `index`, and set its zeroed `unsure_mask`, both in place."""
    curve, filled_area, unsure_area, unsure_boxes = video.reader.curve, 0, 0, []
    for region in video.get_regions(index):
        fill, is_unsure = np.full((*region.box.size, 3), video.bar_color), np.zeros(region.box.size, bool)
        if region.box in fills:
            window, rgb, low_confidence_mask = fills[region.box]
            interior = window.box.relative_to(region.box).slices
            fill[interior], is_unsure[interior] = rgb, low_confidence_mask
        is_filled = region.repaint_mask & (region.weight > 0)
        original = to_array(frame[region.box.slices])
        blended = curve.compress(original).copy()
        local_region = replace(region, box=Box.from_size(region.box.size), input_mask=region.input_mask & is_filled)
        blend_fill(blended, local_region, fill)
        frame[region.box.slices] = torch.from_numpy(curve.expand(blended, original))
        is_unsure &= is_filled
        filled_area, unsure_area = filled_area + int(is_filled.sum()), unsure_area + int(is_unsure.sum())
        if box := find_bounding_box(is_unsure):  # zeros that are never written take no memory
            unsure_mask[region.box.slices] = is_unsure
            unsure_boxes.append(box.translate(region.box.top, region.box.left))
    return FrameStatistics(filled_area, unsure_area, Box.from_union(unsure_boxes) if unsure_boxes else None)


def render_video(
    video: MaskedVideo, fills: Iterator[FrameFills]
) -> tuple[torch.Tensor, torch.Tensor, list[FrameStatistics]]:
    """Return the filled frames in their input dtype, the low-confidence masks, and each frame's statistics."""
    frames = video.reader.frames
    # NumPy requests huge pages, which makes the first write several times faster than torch's allocation does.
    results = torch.from_numpy(np.empty((*frames.shape, frames.element_size()), np.uint8)).view(frames.dtype)[..., 0]
    unsure_masks = np.zeros((len(frames), *video.size), np.float32)
    statistics = [
        composite_frame(video, index, next(fills), results[index].copy_(frames[index]), unsure_masks[index])
        for index in track_progress(range(len(frames)))
    ]
    return results, torch.from_numpy(unsure_masks), statistics


def fill_video(
    frames: torch.Tensor, masks: torch.Tensor, references: Sequence[MaskedImage], grow: int, blend: int
) -> tuple[torch.Tensor, torch.Tensor, str]:
    """Fill `masks` in [T, H, W, C] `frames`. Return the frames, [T, H, W] low-confidence masks and a report."""
    frames, masks = validate_inputs(frames, masks)
    reader = FrameReader(frames, fit_tone_curve(frames, references))
    prepared_masks = prepare_masks(reader, masks, grow, blend)
    video = MaskedVideo(reader, prepared_masks.regions)
    validate_has_sources(video, grow)
    shots, matcher = detect_shots(video), FeatureMatcher()
    references = [reference.compress_range(reader.curve) for reference in references]
    shot_references = [register_references(video, shot, references, matcher) for shot in shots]
    validate_registrations(shot_references)
    fills = chain.from_iterable(fill_shot(video, *plan) for plan in zip(shots, shot_references, strict=True))
    results, unsure_masks, statistics = render_video(video, fills)
    return results, unsure_masks, format_report([shot.span for shot in shots], prepared_masks, statistics)
