"""Checking masks against the footage: tracking the parts of an object that a frame's mask has lost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ...core.geometry import Box, get_size
from ...core.masks import InpaintRegion, find_bounding_box
from ...core.morphology import (
    compute_distance_transform,
    dilate_mask,
    erode_mask,
    label_components,
    sum_per_component,
)
from ...core.opencv import cv2
from ...core.progress import check_cancellation, track_progress
from ...core.types import Array, BoolMask
from .frame_reader import FrameReader
from .margins import PackedRegion
from .masked_video import compute_proxy_valid_mask

# Lengths and areas are in proxy pixels.
PROGRESS_FRACTION = 0.04  # of a fill's remaining time, for each direction
GROUPING_RADIUS = 3  # parts of a mask this near each other are one object
SEARCH_RADIUS = 24  # of an object's motion between two frames
MIN_PART_AREA = 9
MIN_STEADY_IOU = 0.6  # masks that overlap this much are compared by their shapes first, which reads no pixels
MAJOR_FRACTION = 0.4  # of an object; a larger loss is tracked for any number of frames
MAX_MINOR_LENGTH = 8  # frames for which a smaller loss is tracked
MAX_TERMINAL_LENGTH = 2  # frames with a partial mask that are repaired although no later mask confirms the object
MIN_RECOVERED_FRACTION = 0.7  # of a lost part's area, for a mask to have it again
# A part is still present if its color error is below a fraction of its contrast with the surroundings, which is lower
# for a minor part, as that may match by chance; and below a multiple of the error of the object's motion, plus a floor.
MAJOR_CONTRAST_FRACTION, MINOR_CONTRAST_FRACTION, MIN_CONTRAST = 0.65, 0.3, 0.03
MAX_ERROR_RATIO, ERROR_FLOOR = 2, 0.02
MAX_HISTOGRAM_DRIFT = 0.5  # of the distance from a part's first colors to those of its surroundings

type Shift = tuple[int, int]  # (dy, dx)


class MaskRepairs(NamedTuple):
    """Additions to the masks, by frame index."""

    filled: dict[int, list[PackedRegion]]
    excluded: dict[int, list[PackedRegion]]  # where the object stays in the frame, but is never used as a source


class Template(NamedTuple):
    """An object in one proxy. The arrays cover `box`, which includes some of its surroundings."""

    box: Box
    rgb: Array
    mask: BoolMask


def crop_with_padding(image: Array, box: Box) -> Array:
    """Return `box` of `image`, which may extend past its border, with zeros there."""
    crop, overlap = np.zeros((*box.size, *image.shape[2:]), image.dtype), box.intersect(Box.from_size(get_size(image)))
    if min(overlap.size) > 0:
        crop[overlap.relative_to(box).slices] = image[overlap.slices]
    return crop


def locate_template(template: Template, rgb: Array, initial_shift: Shift = (0, 0)) -> Shift:
    """Return the shift near `initial_shift` that minimizes the squared difference under `template.mask`."""
    box, radius = template.box.translate(*initial_shift), SEARCH_RADIUS
    search_box = Box(box.top - radius, box.left - radius, box.bottom + radius, box.right + radius)
    costs: Array = cv2.matchTemplate(
        crop_with_padding(rgb, search_box), template.rgb, cv2.TM_SQDIFF, mask=template.mask.view(np.uint8)
    )
    distances = np.abs(np.arange(-radius, radius + 1))
    costs += 1e-5 * template.mask.sum() * np.add.outer(distances, distances)  # breaks ties
    y, x = divmod(int(costs.argmin()), 2 * radius + 1)
    return initial_shift[0] + y - radius, initial_shift[1] + x - radius


def compute_color_errors(template: Template, rgb: Array, shift: Shift) -> Array:
    return np.abs(crop_with_padding(rgb, template.box.translate(*shift)) - template.rgb).mean(2)


def compute_contrasts(template: Template) -> Array:
    """Return each pixel's mean absolute difference from a few colors of the object's surroundings."""
    surroundings = template.rgb[~template.mask]
    colors = surroundings[:: len(surroundings) // 8 + 1]
    return sum((np.abs(template.rgb - color).mean(2) for color in colors), np.zeros(template.box.size)) / max(
        len(colors), 1
    )


def compute_color_quantiles(colors: Array) -> Array:
    """Return 16 quantiles of each channel of [N, 3] `colors`, which do not depend on the object's pose."""
    return np.sort(colors, 0)[np.arange(1, 32, 2) * len(colors) // 32]


def find_missing_part(object_mask: BoolMask, mask: BoolMask) -> BoolMask:
    """Return `object_mask` outside `mask`, without the slivers that a small misalignment leaves."""
    missing = object_mask & ~mask
    if missing.sum() > 0.5 * object_mask.sum():  # which may be a thin object
        return missing
    return dilate_mask(erode_mask(missing, 1, square=True), 1, square=True)


def is_mask_steady(box: Box, object_mask: BoolMask, next_mask: BoolMask) -> bool:
    """Whether `next_mask` covers `object_mask`, which covers `box`, as it is or after a small translation."""
    if not find_missing_part(object_mask, next_mask[box.slices]).any():
        return True
    context = box.expand(SEARCH_RADIUS // 2, get_size(next_mask))
    previous, current = crop_with_padding(object_mask, context.relative_to(box)), next_mask[context.slices]
    if (previous & current).sum() < MIN_STEADY_IOU * (previous | current).sum():
        return False
    centroids = np.argwhere(current).mean(0), np.argwhere(previous).mean(0)
    dy, dx = np.rint(centroids[0] - centroids[1]).astype(int).tolist()
    return not find_missing_part(object_mask, crop_with_padding(next_mask, box.translate(dy, dx))).any()


def split_objects(mask: BoolMask) -> Iterator[tuple[Box, BoolMask]]:
    labels = label_components(dilate_mask(mask, GROUPING_RADIUS, square=True))
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        object_mask = mask[rows, columns] & (labels[rows, columns] == label)
        if object_mask.sum() >= MIN_PART_AREA:
            yield Box(rows.start, columns.start, rows.stop, columns.stop), object_mask


@dataclass(eq=False)
class LostPart:
    """`part_mask` of an object, while the masks miss it. `shift` is its latest position relative to `template`."""

    template: Template
    part_mask: BoolMask
    shift: Shift
    max_error: float
    color_quantiles: Array
    margin: int  # proxy pixels by which a translation may miss the object, which deforms
    is_major: bool
    is_recovered: bool = False
    boxes: dict[int, Box] = field(default_factory=dict)  # by frame index

    def matches_colors(self, rgb: Array) -> bool:
        """Whether the part, in `rgb`, has its first colors while its surroundings do not. If not, its track slipped."""
        drift, contrast = (
            np.abs(compute_color_quantiles(rgb[mask]) - self.color_quantiles).mean()
            for mask in (self.part_mask, ~self.template.mask | self.template.mask.all())
        )
        return bool(drift < MAX_HISTOGRAM_DRIFT * contrast)


class MaskChecker:
    def __init__(self, reader: FrameReader, masks: Sequence[PackedRegion | None]) -> None:
        self.reader, self.masks = reader, masks
        self.read_proxy = lru_cache(4)(lambda index: np.nan_to_num(reader.read_proxy(index)[..., :3], posinf=0))
        self.build_proxy_mask = lru_cache(4)(
            lambda mask: (
                ~compute_proxy_valid_mask(reader.size, reader.proxy_size, [mask.unpack_region()] if mask else [])
            )
        )

    def get_mask(self, index: int) -> BoolMask:
        return self.build_proxy_mask(self.masks[index])

    def measure_motion_error(self, template: Template, index: int) -> float | None:
        """Return the error of `template` in frame `index`, or None unless that frame's mask also has the object."""
        if not 0 <= index < len(self.masks):
            return None
        shift = locate_template(template, self.read_proxy(index))
        if crop_with_padding(self.get_mask(index), template.box.translate(*shift))[template.mask].mean() < 0.5:
            return None
        return float(compute_color_errors(template, self.read_proxy(index), shift)[template.mask].mean())

    def detect_lost_part(self, template: Template, index: int, step: int) -> LostPart | None:
        """Return what frame `index` shows of `template`, from frame `index - step`, outside its mask."""
        shift = locate_template(template, self.read_proxy(index))
        missing = find_missing_part(
            template.mask, crop_with_padding(self.get_mask(index), template.box.translate(*shift))
        )
        if not missing.any():
            return None
        errors, contrasts = compute_color_errors(template, self.read_proxy(index), shift), compute_contrasts(template)
        groups = dilate_mask(missing, GROUPING_RADIUS, square=True)
        areas, error_sums, contrast_sums = (sum_per_component(groups, missing * x) for x in (1, errors, contrasts))
        is_large = areas > MAJOR_FRACTION * template.mask.sum()
        max_sums = contrast_sums * np.where(is_large, MAJOR_CONTRAST_FRACTION, MINOR_CONTRAST_FRACTION)
        missing &= (error_sums < max_sums) & (contrast_sums > MIN_CONTRAST * areas)
        if missing.sum() < MIN_PART_AREA:
            return None
        motion_error = self.measure_motion_error(template, index - 2 * step)
        max_error = MAX_ERROR_RATIO * (motion_error or 0) + ERROR_FLOOR
        missing &= error_sums < max_error * areas
        if missing.sum() < MIN_PART_AREA:
            return None
        relative_error = errors[missing].mean() / contrasts[missing].mean()
        depth = min(compute_distance_transform(~missing).max(), SEARCH_RADIUS)
        return LostPart(
            template,
            missing,
            shift,
            max_error=min(max_error, (max_sums[missing] / areas[missing]).mean()),
            color_quantiles=compute_color_quantiles(template.rgb[missing]),
            margin=1 + round(2 * depth * relative_error),
            # An object that only one mask has may be a stray blob, which would hide the background in every frame.
            is_major=motion_error is not None and bool(is_large[missing].any()),
            boxes={index: template.box.translate(*shift)},
        )

    def advance_part(self, part: LostPart, index: int, step: int) -> bool:
        """Track `part` into frame `index`, and return whether it is still both present and unmasked."""
        previous_box = part.template.box.translate(*part.shift)
        previous = Template(
            previous_box, crop_with_padding(self.read_proxy(index - step), previous_box), part.template.mask
        )
        # The original template does not drift, and the previous frame's follows an object that changes.
        for template, initial_shift in ((part.template, part.shift), (previous, (0, 0))):
            shift = locate_template(template, self.read_proxy(index), initial_shift)
            box = template.box.translate(*shift)
            search_mask = dilate_mask(part.part_mask, (part.margin - 1) * part.is_major, square=True)
            masked_area = crop_with_padding(self.get_mask(index), box)[search_mask].sum()
            if masked_area > MIN_RECOVERED_FRACTION * part.part_mask.sum():
                part.is_recovered = True
                return False
            rgb = crop_with_padding(self.read_proxy(index), box)
            error = np.abs(rgb - template.rgb)[part.part_mask].mean()
            is_inside = crop_with_padding(np.ones(self.reader.proxy_size, bool), box)[part.part_mask].mean() > 0.5
            if is_inside and error < part.max_error and part.matches_colors(rgb):
                part.template, part.shift, part.boxes[index] = template, shift, box
                return part.is_major or len(part.boxes) <= MAX_MINOR_LENGTH
        return False

    def track_lost_parts(self, indices: range) -> Iterator[LostPart]:
        """Yield each part that the masks lose in the order of `indices`, when its track ends."""
        active: list[LostPart] = []
        for index in track_progress(indices[1:], PROGRESS_FRACTION):
            previous_index = index - indices.step
            still_active = [part for part in active if self.advance_part(part, index, indices.step)]
            yield from (part for part in active if part not in still_active)
            active = still_active
            if self.masks[previous_index] == self.masks[index]:
                continue
            for box, object_mask in split_objects(self.get_mask(previous_index)):
                check_cancellation()
                if not is_mask_steady(box, object_mask, self.get_mask(index)):
                    template = Template(box, self.read_proxy(previous_index)[box.slices].copy(), object_mask)
                    active += filter(None, [self.detect_lost_part(template, index, indices.step)])
        yield from active

    def render_part(self, part: LostPart, index: int) -> PackedRegion | None:
        """Return `part` in frame `index` at full resolution, with its margin."""
        size, proxy_size = self.reader.size, self.reader.proxy_size
        mask = crop_with_padding(part.part_mask, Box.from_size(proxy_size).relative_to(part.boxes[index]))
        mask = dilate_mask(mask, part.margin, square=True)
        if (proxy_box := find_bounding_box(mask)) is None:
            return None
        box = proxy_box.rescale(proxy_size, size)
        weight = cv2.resize(mask[proxy_box.slices].astype(np.float32), box.size[::-1], interpolation=cv2.INTER_NEAREST)
        return PackedRegion.from_region(InpaintRegion(box, weight, weight > 0))


def repair_masks(reader: FrameReader, masks: Sequence[PackedRegion | None]) -> MaskRepairs:
    """Return the parts of the masked objects that frames show outside their `masks`.

    A part is filled if masks both before and after the frame have it. If only one side has, as when the masks start
    late, the user may want it there, so it is only excluded from the sources.
    """
    checker, repairs = MaskChecker(reader, masks), MaskRepairs(defaultdict(list), defaultdict(list))
    one_sided: list[dict[int, list[PackedRegion]]] = [defaultdict(list), defaultdict(list)]
    for indices, unconfirmed in zip((range(len(masks)), range(len(masks))[::-1]), one_sided, strict=True):
        for part in checker.track_lost_parts(indices):
            is_terminal = len(part.boxes) <= MAX_TERMINAL_LENGTH and all(masks[index] for index in part.boxes)
            target = repairs.filled if part.is_recovered or is_terminal else unconfirmed
            for index in part.boxes if part.is_recovered or part.is_major else ():
                if region := checker.render_part(part, index):
                    target[index].append(region)
    for unconfirmed, opposite in (one_sided, one_sided[::-1]):
        for index, regions in unconfirmed.items():
            others = [*opposite.get(index, []), *repairs.filled.get(index, [])]
            for region in regions:
                is_confirmed = any(min(region.box.intersect(other.box).size) > 0 for other in others)
                (repairs.filled if is_confirmed else repairs.excluded)[index].append(region)
    return MaskRepairs(dict(repairs.filled), dict(repairs.excluded))
