"""Training images with their captions and subject masks, from a directory or from node inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from PIL import Image, ImageOps

from ..imaging.core.geometry import Size
from ..imaging.core.mask_inputs import parse_masks
from ..imaging.core.progress import track_progress
from ..imaging.core.validation import MAX_MEGAPIXELS, validate_batch_size, validate_images
from .dataset_index import IMAGE_SUFFIXES, format_skipped_files, read_text, walk_directories

MAX_IMAGE_COUNT = 100_000
PIXEL_LIMIT_LOCK = Lock()


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """One subject in one image. Files are loaded lazily, and a `mask` of None selects the alpha channel."""

    name: str
    source: Path | torch.Tensor
    mask: Path | torch.Tensor | None
    caption: str
    tag: str = ""
    confidence: float = 1.0

    def load_pixels(self, resolution: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return (RGB [H, W, 3], the subject mask [h, w] or None), each reduced as `read_image` describes."""
        pixels, size = read_image(self.source, "RGBA", resolution)
        if self.mask is None:
            return pixels[..., :3], pixels[..., 3] if pixels[..., 3:].lt(1).any() else None
        mask_source = self.mask if isinstance(self.mask, Path) else self.mask[..., None]
        mask, mask_size = read_image(mask_source, "LA", resolution)
        if not mask_size.has_same_aspect_ratio(size):
            raise ValueError(
                f"{self.name} is {size} but its mask is {mask_size}, a different shape. "
                "Create the mask from that image, in the same orientation."
            )
        return pixels[..., :3], mask.prod(-1)


@dataclass(frozen=True, eq=False)
class ImageDataset:
    subjects: list[TrainingImage]
    skipped_lines: list[str] = field(default_factory=list)  # report lines that list the skipped files


def read_image(source: Path | torch.Tensor, mode: str, resolution: int) -> tuple[torch.Tensor, Size]:
    """Return (pixels [H, W, C] in [0, 1], the original size). A file is converted to the Pillow `mode`.

    A large file is downsampled by an integer factor, to a short side of at least twice `resolution` pixels.
    """
    if isinstance(source, torch.Tensor):
        return source, Size.from_image(source)
    try:
        with open_large_image(source) as image:
            size = Size(image.height, image.width)
            if size.height * size.width > MAX_MEGAPIXELS * 1e6:
                raise ValueError(f"its size {size} exceeds the limit of {MAX_MEGAPIXELS} megapixels")
            if image.mode in ("I", "F"):  # Pillow would clip it to white
                raise ValueError("32-bit grayscale is not supported")
            image.draft(None, (2 * resolution, 2 * resolution))
            stored_size = image.size
            ImageOps.exif_transpose(image, in_place=True)
            size = size if image.size == stored_size else Size(size.width, size.height)
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            factor = max(min(image.size) // (2 * resolution), 1)
            # Reduce each channel separately: Pillow premultiplies alpha, which zeroes the RGB of transparent pixels.
            channels = [np.asarray(channel.reduce(factor)) for channel in image.convert(mode).split()]
            return torch.from_numpy(np.stack(channels, -1)) / 255, size
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{source.parent.name}/{source.name} cannot be read ({error}). Save it again as PNG or JPEG, or remove it."
        ) from error


def open_large_image(path: Path) -> Image.Image:
    """Open `path` with Pillow's process-wide limit of 179 megapixels raised temporarily, since phones produce 200."""
    with PIXEL_LIMIT_LOCK:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_MEGAPIXELS * 10**6
        try:
            return Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def read_image_dataset(directory: Path) -> ImageDataset:
    """Index the images under `directory` recursively, with one subject per mask. Only the captions are read."""
    entries, skipped = [], []
    for listing in walk_directories(directory):
        entries += listing.entries
        skipped += listing.list_unused_files(
            path
            for image_path, masks, caption_path in listing.entries
            for path in (image_path, caption_path, *(mask.path for mask in masks))
        )
    if not 0 < len(entries) <= MAX_IMAGE_COUNT:
        raise ValueError(
            f"The directory `{directory.name}` has {len(entries)} images ({', '.join(IMAGE_SUFFIXES)}). "
            f"Choose one with between 1 and {MAX_IMAGE_COUNT}."
        )
    subjects = []
    for image_path, masks, caption_path in track_progress(entries):
        caption = " ".join(read_text(caption_path).split()) if caption_path else ""
        for mask_path, tag, confidence in masks:
            name = (mask_path or image_path).relative_to(directory).as_posix()
            subjects.append(TrainingImage(name, image_path, mask_path, caption, tag, confidence))
    return ImageDataset(subjects, format_skipped_files(directory, skipped))


def collect_image_dataset(
    images: Sequence[torch.Tensor],
    masks: Sequence[torch.Tensor],
    captions: Sequence[str | list[str]],
    tags: Sequence[str | list[str]],
    confidences: Sequence[float | list[float]],
) -> ImageDataset:
    """Build a dataset from node inputs. Each is a list of items or batches, and a single item is broadcast."""
    pixels = [image for batch in track_progress(images, 0.5) for image in validate_images(batch, "image")]
    subject_masks = [mask for batch in track_progress(masks) for mask in parse_masks(batch, "subject_mask")]

    def broadcast_input[Value](name: str, values: Sequence[Value | list[Value]]) -> list[Value]:
        items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
        validate_batch_size(name, len(items), "image", len(pixels))
        return items * (len(pixels) // len(items))

    texts = broadcast_input("caption", captions), broadcast_input("tag", tags)
    records = zip(
        pixels,
        broadcast_input("subject_mask", subject_masks),
        *texts,
        broadcast_input("confidence", confidences),
        strict=True,
    )
    subjects = [TrainingImage(f"picture {number}", *record) for number, record in enumerate(records, 1)]
    return ImageDataset(subjects)
