"""Frequency-separation detail transfer: a fill takes its high frequencies from references that agree with it."""

import numpy as np

from ...core.arrays import apply_linear_ramp, compute_rms_difference
from ...core.compositing import alpha_blend
from ...core.conversion import to_grayscale
from ...core.filters import gaussian_blur
from ...core.geometry import Box, get_size, scale_size
from ...core.mask_components import split_connected_regions
from ...core.masked_image import MaskedArray, remap_masked_image
from ...core.opencv import cv2
from ...core.resize import resize_antialiased
from ...core.transforms import create_pixel_grid, get_crop_to_image_matrix, transform_points
from ...core.types import Array
from ...core.warp import sample_bilinear, warp_by_flow
from ...photometric.color_transform import apply_color_transform, fit_color_transform
from ...photometric.grain import GRAIN_CONTEXT_MARGIN
from ...registration.optical_flow import MIN_FLOW_SIDE_LENGTH, estimate_dis_flow
from ...registration.similarity import compute_texture_similarity
from .layout import TargetPanel
from .reference_panel import ReferencePanel

MAX_REDUCED_SCALE = 0.9  # a panel at a larger scale has lost no detail
MIN_CORRELATION = 0.95  # of a result with the panel around the region, for its finest texture to be kept
VAE_DETAIL_SCALE = 1 / 3  # of the panel's scale; a VAE resynthesizes any finer texture
VARIANCE_EPSILON = 2e-5  # of a flat patch, in the compared band
CORRELATION_RAMP = 0.6, 0.9  # over which a reference's detail fades in
MAX_COLOR_DIFFERENCE = 0.08
WARP_TILE_SIZE = 1024  # bounds memory, and OpenCV cannot warp a side of 32,767 pixels


def transfer_reference_detail(upscaled: Array, fill: Array, box: Box, crop: Array, target: TargetPanel) -> None:
    """Replace the high frequencies of `fill`, in place, where a reference agrees with `upscaled`.

    Both cover `box` of the target at full resolution. `crop` is the model's whole crop at its size in the panel.
    """
    scale, image_size = len(crop) / target.placement.source_box.size.height, target.placement.image_size
    views = [view for view in target.used_views if view.is_warped or scale < MAX_REDUCED_SCALE]
    if not views or min(get_size(crop)) < MIN_FLOW_SIDE_LENGTH:
        return
    cutoffs = [VAE_DETAIL_SCALE] * is_texture_resynthesized(crop, target) + [1] * (scale < MAX_REDUCED_SCALE)
    sources = [DetailSource(view, crop) for view in views if cutoffs and view.homography is not None]
    # One component at a time, so that the space between the components of one crop costs nothing.
    for region in split_connected_regions(target.region, image_size) if sources else []:
        context = region.box.expand(GRAIN_CONTEXT_MARGIN, image_size).intersect(box)
        window, interior = context.relative_to(box).slices, region.box.relative_to(context).slices
        sizes = (scale_size(context.size, min(scale, 1) * cutoff) for cutoff in cutoffs)
        bands = [DetailBand(resize_antialiased(upscaled[window], size)) for size in sizes]
        for source in sources:
            rgb, valid_mask = source.warp_to_box(context)
            for band in bands:
                band.update_best_detail(np.minimum(rgb, 1) if source.reference.peak > 1 else rgb, valid_mask)
        detailed = fill[window]
        for band in bands:
            detailed = band.apply_detail(detailed)
        np.copyto(fill[window][interior], detailed[interior], where=region.weight[..., None] > 0)


def warp_references(box: Box, crop: Array, target: TargetPanel) -> Array:
    """Return `box` of the target from the first reference that shows each pixel, unclipped, and 0 where none does."""
    warped = np.zeros((*box.size, 3), np.float32)
    for view in reversed(target.used_views):
        if view.homography is not None and min(get_size(crop)) >= MIN_FLOW_SIDE_LENGTH:
            rgb, valid_mask = DetailSource(view, crop).warp_to_box(box)
            np.copyto(warped, rgb, where=valid_mask[..., None])
    return warped


def is_texture_resynthesized(crop: Array, target: TargetPanel) -> bool:
    """Whether the model's `crop` has other fine texture than its input outside the mask, as after a VAE."""
    window = target.placement.destination_box.slices
    similarity = compute_high_pass_similarity(crop, target.panel[window])[~target.mask[window]]
    return len(similarity) > 0 and bool(similarity.mean() < MIN_CORRELATION)


class DetailBand:
    """The fill's `low_pass`, and at each pixel the high-pass residual of the reference that is most similar to it."""

    def __init__(self, low_pass: Array):
        self.low_pass, self.best_similarity = low_pass, np.zeros(get_size(low_pass), np.float32)
        self.detail: Array | float = 0

    def update_best_detail(self, reference: Array, valid_mask: Array) -> None:
        """Select, and do not average, full-resolution `reference`, since a mean of several would blur the detail."""
        size, low_pass = get_size(reference), resize_antialiased(reference, get_size(self.low_pass))
        is_valid = resize_antialiased(valid_mask, get_size(low_pass), "bilinear") > 0.999
        similarity = compute_high_pass_similarity(self.low_pass, low_pass) * is_valid
        weight = resize_antialiased(similarity > self.best_similarity + 0.02, size, "bilinear")
        self.detail = alpha_blend(self.detail, reference - resize_antialiased(low_pass, size), weight)
        self.best_similarity = np.maximum(self.best_similarity, similarity)

    def apply_detail(self, fill: Array) -> Array:
        size, weight = get_size(fill), apply_linear_ramp(self.best_similarity, *CORRELATION_RAMP)
        if not weight.any():
            return fill
        detailed = resize_antialiased(self.low_pass, size) + self.detail
        return alpha_blend(fill, detailed, resize_antialiased(weight, size, "bilinear"))


class DetailSource:
    """A reference registered to the model's `crop`, by its homography, optical flow and a color transform."""

    def __init__(self, view: ReferencePanel, crop: Array):
        assert view.homography is not None
        rgb, valid_mask = view.warped
        flow = estimate_planar_or_dense_flow(
            crop, apply_color_transform(rgb, fit_color_transform(rgb, crop, valid_mask))
        )
        self.color_transform = fit_color_transform(warp_by_flow(rgb, flow), crop, warp_by_flow(valid_mask, flow) > 0.99)
        panel_to_image = get_crop_to_image_matrix(view.placement.source_box, view.placement.destination_box.size)
        self.image_to_panel, self.panel_to_reference = np.linalg.inv(panel_to_image), view.homography @ panel_to_image
        self.reference, self.flow = view.reference, flow

    def warp_to_box(self, box: Box) -> MaskedArray:
        """Return the reference over `box` of the target, at full resolution."""
        rgb, valid_mask = np.empty((*box.size, 3), np.float32), np.empty(box.size, bool)
        for tile in box.split_into_tiles(WARP_TILE_SIZE):
            tile_to_panel = self.image_to_panel @ get_crop_to_image_matrix(tile, tile.size)
            points = transform_points(tile_to_panel, create_pixel_grid(tile.size))
            points = transform_points(self.panel_to_reference, points + sample_bilinear(self.flow, points))
            warped, window = remap_masked_image(self.reference.masked_image, points), tile.relative_to(box).slices
            rgb[window], valid_mask[window] = apply_color_transform(warped.rgb, self.color_transform), warped.valid_mask
        return MaskedArray(rgb, valid_mask)


def estimate_planar_or_dense_flow(fixed: Array, moving: Array) -> Array:
    """Return the flow of a RANSAC homography, which is precise, except where DIS flow has a clearly lower error."""
    dense, grid = estimate_dis_flow(fixed, moving), create_pixel_grid(get_size(fixed))
    is_textured = compute_texture_similarity(fixed, warp_by_flow(moving, dense))[::4, ::4] > 0.1
    starts, ends = (points[::4, ::4][is_textured] for points in (grid, grid + dense))
    if len(starts) < 16 or (homography := cv2.findHomography(starts, ends, cv2.RANSAC, 0.3)[0]) is None:
        return dense
    planar, dense = transform_points(homography, grid) - grid, gaussian_blur(dense, 4)
    planar_error, dense_error = (
        gaussian_blur(compute_rms_difference(fixed, warp_by_flow(moving, flow)), 5) + 0.002 for flow in (planar, dense)
    )
    return alpha_blend(planar, dense, gaussian_blur(dense_error < 0.8 * planar_error, 4))


def compute_high_pass_similarity(rgb_a: Array, rgb_b: Array) -> Array:
    """Return [H, W] SSIM contrast-structure of the high-pass images: 1 where both are flat, 0 where colors differ."""
    a, b = (gray - gaussian_blur(gray, 1.5) for gray in map(to_grayscale, (rgb_a, rgb_b)))
    similarity = (2 * gaussian_blur(a * b, 3) + VARIANCE_EPSILON) / (gaussian_blur(a * a + b * b, 3) + VARIANCE_EPSILON)
    return similarity * np.clip(2 - gaussian_blur(compute_rms_difference(rgb_a, rgb_b), 2) / MAX_COLOR_DIFFERENCE, 0, 1)
