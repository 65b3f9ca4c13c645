"""The scale and crop that take a painted scene to Restore Subject's output size."""

import math
from typing import NamedTuple

from ...core.geometry import Box, Size, scale_size
from ...core.validation import MAX_MEGAPIXELS
from .placement import PlacedSubject


class OutputGeometry(NamedTuple):
    """The canvas is upscaled by `scale` to `scene_size`, and cropped to `output_size`."""

    scale: float
    scene_size: Size
    output_size: Size
    is_exact: bool = False  # the user gave `width` or `height`

    def compute_subject_box(self, subject: PlacedSubject) -> Box:
        """Return the subject's box in the upscaled scene, snapped to its native size when within rounding of it."""
        canvas_box, native_size = subject.placement.destination_box, subject.placement.source_box.size
        box = canvas_box.rescale(subject.canvas_size, self.scene_size)
        if abs(self.scale * max(canvas_box.size) - max(native_size)) < (max(1, self.scale) if self.is_exact else 1):
            box = box.resize_about_center(native_size, self.scene_size)
        if not subject.preserves_border:
            return box
        # A photo that touches the canvas's edge is snapped to the scene's, or rounding would leave a painted sliver.
        axes = zip(box.slices, canvas_box.slices, self.scene_size, subject.canvas_size, strict=True)
        return box.translate(
            *(
                -span.start * (canvas_span.start == 0) or (length - span.stop) * (canvas_span.stop == canvas_length)
                for span, canvas_span, length, canvas_length in axes
            )
        )

    def compute_crop_box(self, subject: PlacedSubject) -> Box:
        """Return the center crop of the scene, shifted as far as needed to contain the subject."""
        box, crop = self.compute_subject_box(subject), Box.from_centered_size(self.output_size, self.scene_size)
        dy = min(box.top - crop.top, 0) + max(box.bottom - crop.bottom, 0)
        return crop.translate(dy, min(box.left - crop.left, 0) + max(box.right - crop.right, 0))


def compute_output_geometry(
    subjects: tuple[PlacedSubject, ...], full_size: bool, requested_size: Size, result_scale: float = 1
) -> OutputGeometry:
    """A side of `requested_size` that is 0 is free. `result_scale` is the model output's scale against the canvas."""
    if any(requested_size):
        geometry, hint = compute_exact_geometry(subjects, requested_size), "Lower `width` and `height`."
    else:
        geometry = compute_native_geometry(subjects if full_size else (), subjects[0].canvas_size, result_scale)
        hint = "Turn `full_size` off, or scale the subject's image down."
    if math.prod(geometry.scene_size) > MAX_MEGAPIXELS * 1e6:
        raise ValueError(
            f"The scene would be {geometry.scene_size}, past the limit of {MAX_MEGAPIXELS} megapixels. {hint}"
        )
    return geometry


def compute_native_geometry(subjects: tuple[PlacedSubject, ...], canvas_size: Size, min_scale: float) -> OutputGeometry:
    """Scale the scene until each of `subjects` has its native resolution."""
    sizes = [(subject.placement.source_box.size, subject.placement.destination_box.size) for subject in subjects]
    scales = [max(native) / max(placed) for native, placed in sizes]
    # A photo that keeps every pixel is not upscaled either.
    scale = max(scales if any(subject.preserves_border for subject in subjects) else [min_scale, *scales])

    def compute_length(axis: int) -> int:
        native_lengths = [native[axis] for native, _ in sizes]
        if len(subjects) == 1 and subjects[0].preserves_border and sizes[0][1][axis] == canvas_size[axis]:
            return native_lengths[0]
        return max([round(canvas_size[axis] * scale), *native_lengths])  # rounding must not crop a subject

    size = Size(compute_length(0), compute_length(1))
    return OutputGeometry(scale, size, size)


def compute_exact_geometry(subjects: tuple[PlacedSubject, ...], requested_size: Size) -> OutputGeometry:
    """Scale the scene uniformly to cover `requested_size`, and crop the excess."""
    canvas_size = subjects[0].canvas_size
    scale = max(requested_size.height / canvas_size.height, requested_size.width / canvas_size.width)
    scene_size = scale_size(canvas_size, scale)
    size = Size(requested_size.height or scene_size.height, requested_size.width or scene_size.width)
    geometry = OutputGeometry(scale, scene_size, size, is_exact=True)
    if any(geometry.compute_subject_box(subject).size.compute_fit_scale(size) < 1 for subject in subjects):
        # Rounded up, so that a photo of the canvas's full height is not cropped.
        suggested_size = Size(canvas_size.height, math.ceil(canvas_size.height * size.width / size.height))
        raise ValueError(
            f"Cropping a canvas of {canvas_size} to the shape of {size} would cut the subject. "
            f"Give Place Subject's `width` and `height` that shape, such as {suggested_size}, or lower its `scale`."
        )
    return geometry
