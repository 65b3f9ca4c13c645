"""Choosing the crop of an image that a model's fixed-size input panel shows, and resampling it into the panel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .geometry import Box, Size, compute_geometric_mean_side, get_size, scale_size
from .resize import resize_antialiased, resize_image
from .transforms import get_crop_to_image_matrix, get_resize_matrix
from .types import Array
from .warp import warp_perspective

# A multiple of every model's coarsest token, so that the seam between panels is a token boundary in every layer.
PANEL_SIZE_MULTIPLE = 64
CONTEXT_MARGIN_FRACTION = 0.5  # on each side of a box, of its geometric mean side
MAX_ASPECT_CHANGE = 1.3  # an editor may return a panel in the nearest aspect ratio that it supports


@dataclass(frozen=True)
class Placement:
    """`source_box` of an image is resized onto `destination_box` of a panel. The rest of the panel is padding."""

    image_size: Size
    source_box: Box
    destination_box: Box
    panel_size: Size

    def is_plausible_output_size(self, size: Size) -> bool:
        """Whether a model could have returned the panel at `size`."""
        aspect_change = size.width / size.height * self.panel_size.height / self.panel_size.width
        return 1 / MAX_ASPECT_CHANGE < aspect_change < MAX_ASPECT_CHANGE


def add_context_margin(box: Box, image_size: Size) -> Box:
    margin = 2 * round(CONTEXT_MARGIN_FRACTION * compute_geometric_mean_side(box.size))
    return box.resize_about_center(Size(box.size.height + margin, box.size.width + margin), image_size)


def choose_panel_size(crops: Sequence[Box], image_size: Size, resolution: int) -> Size:
    """Return a size of about `resolution` squared in area, with the aspect ratio of `crops`, or square if all fit."""
    height = max(min(resolution, image_size.height), *(crop.size.height for crop in crops))
    width = max(min(resolution, image_size.width), *(crop.size.width for crop in crops))
    # A very narrow panel gives the model no context, so an elongated crop is widened.
    height, width = max(height, min(width // 2, image_size.height)), max(width, min(height // 2, image_size.width))
    stretch = min(max(math.sqrt(width / height), PANEL_SIZE_MULTIPLE / resolution), resolution / PANEL_SIZE_MULTIPLE)
    lengths = resolution / stretch, resolution * stretch
    return Size(*(PANEL_SIZE_MULTIPLE * max(round(length / PANEL_SIZE_MULTIPLE), 1) for length in lengths))


def compute_placement(required_box: Box, context_box: Box, image_size: Size, panel_size: Size) -> Placement:
    """Show all of `required_box`, and as much of `context_box` as fills the panel.

    The aspect ratio is preserved, and only an image that is smaller than the panel is upscaled.
    """
    cover_scale = max(panel_size.height / image_size.height, panel_size.width / image_size.width)
    scale = min(
        max(context_box.size.compute_fit_scale(panel_size), cover_scale),
        required_box.size.compute_fit_scale(panel_size),
        max(1.0, image_size.compute_fit_scale(panel_size)),
    )
    crop = required_box.resize_about_center(Size(*(round(length / scale) for length in panel_size)), image_size)
    return Placement(image_size, crop, Box.from_centered_size(scale_size(crop.size, scale), panel_size), panel_size)


def compute_destination_box(size: Size, bounds: Size, scale: float, x: float, y: float) -> Box:
    """Position `size` times `scale` inside `bounds`. `x` and `y` run from 0, at the top left, to 1."""
    height, width = size = scale_size(size, scale)
    return Box.from_size(size).translate(round(y * (bounds.height - height)), round(x * (bounds.width - width)))


def pad_to_panel(image: Array, placement: Placement, value: float | None = None) -> Array:
    """Pad `image`, which covers `placement.destination_box`, with `value`, or else by replicating its border."""
    box, panel_size = placement.destination_box, placement.panel_size
    if box.size == panel_size:
        return image
    margins = [(box.top, panel_size.height - box.bottom), (box.left, panel_size.width - box.right), (0, 0)][
        : image.ndim
    ]
    return np.pad(image, margins, "edge") if value is None else np.pad(image, margins, constant_values=value)


def sample_crop(image: Array, placement: Placement, min_value: float = 0) -> Array:
    """Return the placement's crop at its size in the panel, clipped to [`min_value`, 1].

    `image` may have another resolution than `placement.image_size`, as a ControlNet hint does.
    """
    size, output_size = get_size(image), placement.destination_box.size
    source_box = placement.source_box.rescale(placement.image_size, size)
    if size == placement.image_size:
        return resize_antialiased(image[source_box.slices], output_size).clip(min_value, 1)
    # The crop's edges fall between pixels of `image`, so supersample the covering box at the exact positions.
    double_size = scale_size(output_size, 2)
    source = resize_antialiased(image[source_box.slices], Size(*map(min, source_box.size, double_size)))
    transform = (
        np.linalg.inv(get_crop_to_image_matrix(source_box, get_size(source)))
        @ get_resize_matrix(placement.image_size, size)
        @ get_crop_to_image_matrix(placement.source_box, double_size)
    )
    crop = resize_image(warp_perspective(source, transform, double_size), output_size)
    return crop.reshape(output_size + image.shape[2:]).clip(min_value, 1)  # OpenCV drops a channel axis of length 1
