"""Restore Subject: compositing the subject's own pixels over the painted scene, at the requested size."""

import math

import numpy as np
import torch

from ...core.arrays import multiply_channels
from ...core.compositing import alpha_blend
from ...core.conversion import to_array
from ...core.dynamic_range import clip_highlights, find_peak, is_unclipped, restore_highlights
from ...core.geometry import Box, Size, get_size
from ...core.morphology import dilate_mask
from ...core.progress import check_cancellation, track_progress
from ...core.push_pull import fill_from_nearest
from ...core.resize import resize_antialiased, resize_premultiplied
from ...core.types import Array
from ...core.vae_crop import list_uncropped_sizes, undo_vae_crop
from ...core.validation import validate_finite, validate_images
from ...photometric.seam_offset import blend_seam, remove_color_offset
from .output_geometry import OutputGeometry, compute_output_geometry
from .placement import PlacedSubject, compute_overlap_alpha

HALO_RADIUS = 3  # canvas pixels around a cutout into which a VAE bleeds its color
SEAM_BLEND_WIDTH = 16  # canvas pixels


def restore_subjects(
    results: torch.Tensor, subjects: tuple[PlacedSubject, ...], full_size: bool, requested_size: Size
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the images and the subject's alpha in each. `results` has equally many variations for each subject."""
    results, panel_size = validate_images(results, "image"), subjects[0].placement.panel_size
    if not list_uncropped_sizes(Size.from_image(results), panel_size) or len(results) % len(subjects):
        raise ValueError(
            f"`image` has {len(results)} of {Size.from_image(results)} but `placement` describes {len(subjects)} of "
            f"{panel_size}. Connect the whole decoded canvas, and the Place Subject that made it."
        )
    validate_finite(results, "image")
    repeated = [subjects[index * len(subjects) // len(results)] for index in range(len(results))]
    scenes = [undo_vae_crop(r, s.canvas, ~s.mask) for r, s in zip(to_array(results[..., :3]), repeated, strict=True)]
    geometry = compute_output_geometry(subjects, full_size, requested_size, scenes[0].shape[1] / panel_size.width)
    shape = len(results), *geometry.output_size
    images, masks = np.empty((*shape, 3), np.float32), np.zeros(shape, np.float32)
    for scene, subject, image, mask in zip(track_progress(scenes), repeated, images, masks, strict=True):
        box = geometry.compute_subject_box(subject).relative_to(geometry.compute_crop_box(subject))
        peak = render_background(image, scene, subject, box, geometry)
        mask[box.slices] = composite_subject(image[box.slices], subject, peak)
        if subject.preserves_border:
            blend_seam(image, box, math.ceil(SEAM_BLEND_WIDTH * geometry.scale), peak)
    return torch.from_numpy(images), torch.from_numpy(masks)


def render_background(image: Array, scene: Array, subject: PlacedSubject, box: Box, geometry: OutputGeometry) -> float:
    """Write the upscaled `scene` to `image`, in which the subject will cover `box`. Return the peak value of both."""
    if subject.alpha is None:
        corrected = remove_color_offset(clip_highlights(scene), subject.canvas, ~subject.mask)
    else:
        corrected = scene = erase_subject(scene, subject)
    upscale_scene(corrected, subject, geometry).clip(0, 1, out=image)
    peak = find_peak(subject.rgb)
    if is_unclipped(scene):
        restore_highlights(image, upscale_scene(scene, subject, geometry))
        return max(peak, find_peak(scene))
    if subject.alpha is None and peak > 1:  # a photo's highlights continue into the scene, and a cutout's do not
        guide = np.zeros_like(image)
        guide[box.slices] = resize_antialiased(subject.rgb, box.size)
        restore_highlights(image, guide)
    return peak


def erase_subject(scene: Array, subject: PlacedSubject) -> Array:
    """Fill the cutout and its halo from the nearest background pixel. Any wider average would lighten its shadow."""
    halo = dilate_mask(~subject.mask, HALO_RADIUS, square=True)
    return fill_from_nearest(scene, resize_antialiased(halo, get_size(scene), "bilinear") <= 0)


def upscale_scene(scene: Array, subject: PlacedSubject, geometry: OutputGeometry) -> Array:
    unpadded = scene[Box.from_size(subject.canvas_size).rescale(subject.placement.panel_size, get_size(scene)).slices]
    return resize_antialiased(unpadded, geometry.scene_size)[geometry.compute_crop_box(subject).slices]


def composite_subject(window: Array, subject: PlacedSubject, peak: float) -> Array:
    """Composite the premultiplied subject over `window` (Porter-Duff over), in place, and return its alpha."""
    size = get_size(window)
    if subject.alpha is None:
        alpha = compute_overlap_alpha(subject.placement, subject.canvas_size, size, subject.overlap)
        premultiplied = multiply_channels(resize_antialiased(subject.rgb, size), alpha)
    else:
        premultiplied, alpha = resize_premultiplied(subject.rgb, subject.alpha, size, "bilinear")
    check_cancellation()
    premultiplied += alpha_blend(window, 0, alpha, out=window)
    premultiplied.clip(min(float(subject.rgb.min()), 0), peak, out=window)
    return alpha
