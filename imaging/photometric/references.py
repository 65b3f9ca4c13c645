"""Reference and subject images, with the alpha and the region of interest that their masks give them."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch

from ..core.batches import get_batch_item
from ..core.borders import remove_opaque_lines
from ..core.compositing import NEUTRAL_GRAY, alpha_blend
from ..core.conversion import to_array
from ..core.dynamic_range import find_peak
from ..core.geometry import Box, Size, get_size
from ..core.mask_inputs import parse_optional_masks, validate_mask_shape
from ..core.masked_image import MaskedImage
from ..core.masks import find_bounding_box
from ..core.placement import Placement
from ..core.progress import check_cancellation
from ..core.resize import resize_antialiased
from ..core.types import Array
from ..core.validation import validate_batch_size, validate_images
from .matting import estimate_foreground_color, find_subject_box, normalize_alpha

MAX_REFERENCES = 8
MIN_OPAQUE_ALPHA = 0.95


@dataclass(frozen=True, eq=False)
class Reference:
    image: Array
    alpha_maps: tuple[Array, ...]  # each at its own resolution
    region: Box | None  # the painted region of interest, or else the cutout's bounding box
    name: str  # of its input socket, and its position in a batch, for messages

    @property
    def size(self) -> Size:
        return get_size(self.image)

    @cached_property
    def peak(self) -> float:
        return find_peak(self.image)

    @cached_property
    def alpha(self) -> Array | None:
        """[H, W] at the image's resolution, or None if the image is opaque."""
        maps = [resize_antialiased(alpha, self.size, "bilinear") for alpha in self.alpha_maps if alpha.min() < 1]
        # The minimum and not the product, since an image's alpha and its mask from Load Image are the same matte.
        return normalize_alpha(reduce(np.minimum, maps)) if maps else None

    @cached_property
    def masked_image(self) -> MaskedImage:
        """For registration. A soft edge is invalid too, since it holds some of the old background's color."""
        return MaskedImage(self.image[..., :3], None if self.alpha is None else self.alpha < 0.9)

    def crop_over_gray(self, placement: Placement) -> Array:
        """Return the placement's crop at its size in the panel, composited over gray to hide the old background."""
        rgb = self.image[placement.source_box.slices][..., :3]
        if self.alpha is not None:
            alpha = self.alpha[placement.source_box.slices]
            rgb = alpha_blend(NEUTRAL_GRAY, estimate_foreground_color(rgb, alpha), alpha)
        return resize_antialiased(rgb, placement.destination_box.size).clip(0, 1)


def extract_cutout(subject: Reference) -> tuple[Array, Array | None, Box]:
    """Return the foreground RGB and the alpha (None for an opaque image) in the box of `subject`, and that box."""
    alpha, full_box = subject.alpha, Box.from_size(subject.size)
    if alpha is None or alpha.min() == 1:
        return subject.image[..., :3], None, full_box
    # The threshold is lower than that of `region`, so that a soft shadow is included.
    box = find_subject_box(alpha, 1 - MIN_OPAQUE_ALPHA, subject.size) or full_box
    return estimate_foreground_color(subject.image, alpha)[box.slices], alpha[box.slices], box


def read_references(
    images: torch.Tensor,
    name: str = "reference",
    region: torch.Tensor | None = None,
    cutout_mask: torch.Tensor | None = None,
    subject_mask: torch.Tensor | None = None,
    cutout_socket: str = "cutout_mask",
) -> list[Reference]:
    """Return one for each image of the input `name`. `cutout_mask` is 1 where transparent, `subject_mask` where not."""
    images = validate_images(images, name)
    inputs = {"reference_region": region, cutout_socket: cutout_mask, "subject_mask": subject_mask}
    masks = {
        socket: to_array(validate_mask_shape(mask, images, socket, name))
        for socket, value in inputs.items()
        if (mask := parse_optional_masks(value, socket)) is not None
    }
    pixels, regions = to_array(images), masks.pop("reference_region", None)
    alpha_batches = [1 - mask if socket == cutout_socket else mask for socket, mask in masks.items()]
    alpha_batches += [pixels[..., 3]] if pixels.shape[-1] == 4 else []

    references, size = [], Size.from_image(images)
    count = max(len(batch) for batch in (pixels, regions, *alpha_batches) if batch is not None)
    for index in range(count):
        check_cancellation()
        alpha_maps = tuple(remove_opaque_lines(get_batch_item(batch, index)) for batch in alpha_batches)
        # Soft matting leaves a faint background, which is not part of the subject.
        boxes = [find_subject_box(alpha, float(alpha.max()) / 2, size) for alpha in alpha_maps]
        if None in boxes:
            raise ValueError(
                f"Nothing is left of image {index + 1} of `{name}` once it is cut out. `{cutout_socket}` is 1 where "
                "the image is transparent, and `subject_mask` is 1 on the subject; try the other socket."
            )
        region_box = None if regions is None else find_bounding_box(get_batch_item(regions, index), size)
        subject_box = next((box for box in boxes if box != Box.from_size(size)), None)
        label = f"`{name}` (picture {index + 1})" if count > 1 else f"`{name}`"
        references.append(Reference(get_batch_item(pixels, index), alpha_maps, region_box or subject_box, label))
    return references


def assign_references_to_targets(
    batches: dict[str, list[Reference]], target_count: int, paired: bool | None
) -> list[list[Reference]]:
    """Return one list for all targets or, if the `batches` (by socket name) are `paired` with them, one for each.

    `paired` is None for a node that has no such widget.
    """
    lists = [[reference for batch in batches.values() for reference in batch]]
    if paired:
        target_count = max(map(len, batches.values()), default=1) if target_count == 1 else target_count
        for name, batch in batches.items():
            validate_batch_size(name, len(batch), "target", target_count)
        lists = [[batch[index % len(batch)] for batch in batches.values()] for index in range(target_count)]
    if len(lists[0]) > MAX_REFERENCES:
        hint = ", or turn `paired` on if each belongs to one target" if paired is False else ""
        raise ValueError(
            f"There are {len(lists[0])} references, past the limit of {MAX_REFERENCES}. Keep the closest{hint}."
        )
    return lists
