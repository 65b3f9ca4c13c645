"""Completing a plate where no frame shows the background: by an earlier plate's synthesis, or else by a new one."""

from collections.abc import Iterable

import numpy as np

from ...core.arrays import compute_rms_difference
from ...core.conversion import to_rgb_array
from ...core.geometry import Box
from ...core.masked_image import MaskedImage, crop_masked_image
from ...core.masks import InpaintRegion
from ...core.morphology import dilate_mask, erode_mask
from ...core.progress import track_progress
from ...core.resize import resize_image
from ...core.transforms import get_crop_to_image_matrix
from ...core.types import Array, BoolMask
from ...core.warp import warp_perspective
from ...photometric.seam_offset import compute_membrane_offset
from ...synthesis.inpainting import synthesize_region
from .consensus import MAX_SHADING_DIFFERENCE, UNOBSERVED_UNCERTAINTY
from .edge_interpolation import interpolate_along_edges
from .plates import Plate
from .windows import MAX_THIN_DEPTH, RING_WIDTH

MAX_OUTLIER_FRACTION = 0.25  # of a hole's boundary; past it the scene has changed, and is synthesized again
SEAM_WIDTH = 2  # pixels inside a hole that are interpolated, since those outside it must not change

type EarlierPlate = tuple[Plate, Array]  # and the homography from the current keyframe to its keyframe


def copy_earlier_plate(earlier: EarlierPlate, box: Box, rgb: Array, hole_mask: BoolMask, scale: int) -> None:
    """Fill `hole_mask` of `rgb`, which cover `box`, from `earlier` if that matches its boundary. Update both."""
    plate, homography = earlier
    to_plate = np.linalg.inv(get_crop_to_image_matrix(plate.box, plate.box.size))
    matrix = to_plate @ homography @ get_crop_to_image_matrix(box, box.size)
    is_inside = warp_perspective(np.pad(np.ones(plate.box.size, np.uint8)[1:-1, 1:-1], 1), matrix, box.size) > 0
    is_copied = hole_mask & is_inside
    ring_mask = dilate_mask(is_copied, RING_WIDTH * scale, square=True) & is_inside & ~hole_mask
    if not ring_mask.any():
        return
    warped = warp_perspective(plate.rgb, matrix, box.size, bicubic=True)
    if (compute_rms_difference(warped, rgb)[ring_mask] > MAX_SHADING_DIFFERENCE).mean() < MAX_OUTLIER_FRACTION:
        warped += compute_membrane_offset(warped, rgb, ring_mask, 4 * scale, MAX_SHADING_DIFFERENCE)
        rgb[is_copied], hole_mask[is_copied] = warped[is_copied], False


def synthesize_hole(keyframe: MaskedImage, box: Box, rgb: Array, hole_mask: BoolMask, scale: int) -> Array:
    """Return `rgb`, which covers `box` of `keyframe`, with `hole_mask` synthesized from both."""
    pixels, valid_mask = crop_masked_image(keyframe, Box.from_size(keyframe.size))
    pixels[box.slices], valid_mask[box.slices] = rgb, ~hole_mask
    region = InpaintRegion(box, hole_mask.astype(np.float32), hole_mask)
    for _ in track_progress([region], 0):  # the frame's step stays where it is
        synthesize_region(MaskedImage(pixels, ~valid_mask), region, hole_mask)
    seam_mask = hole_mask & ~erode_mask(hole_mask, SEAM_WIDTH * scale, square=True)
    return interpolate_along_edges(to_rgb_array(pixels[box.slices]), seam_mask)


def complete_plate(plate: Plate, keyframe: MaskedImage, earlier_plates: Iterable[EarlierPlate], scale: int) -> None:
    """Give the unobserved pixels of `plate` a texture, in place. Their uncertainty stays as it is."""
    box = plate.box.intersect(Box.from_size(keyframe.size))
    if min(box.size) == 0:
        return
    interior = box.relative_to(plate.box).slices
    is_unobserved = resize_image(plate.uncertainty, plate.box.size)[interior] > UNOBSERVED_UNCERTAINTY - 1
    is_unobserved = dilate_mask(is_unobserved, 2 * scale, square=True)  # a source's last pixels are resampled badly
    rgb, valid_mask = crop_masked_image(keyframe, box)
    hole_mask = is_unobserved & ~valid_mask
    np.copyto(rgb, plate.rgb[interior], where=~valid_mask[..., None])
    for earlier in earlier_plates:
        copy_earlier_plate(earlier, box, rgb, hole_mask, scale)
        if not hole_mask.any():
            break
    if erode_mask(hole_mask, MAX_THIN_DEPTH * scale, square=True).any():
        rgb = synthesize_hole(keyframe, box, rgb, hole_mask, scale)
    np.copyto(plate.rgb[interior], rgb, where=is_unobserved[..., None])
