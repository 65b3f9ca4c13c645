"""Mask or Alpha: separates a painted mask from file transparency, which Load Image returns on one output."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import folder_paths
import numpy as np
import torch
from comfy_api.latest import io
from PIL import Image, ImageOps

from ...imaging.core.batches import get_batch_item
from ...imaging.core.geometry import Size
from ...imaging.core.mask_inputs import is_empty_mask, parse_masks_for_images, parse_optional_masks
from ...imaging.core.progress import check_cancellation, track_progress
from ...imaging.core.resize import resize_tensor
from ...imaging.core.validation import validate_images
from ..progress import show_progress
from ..schema import build_schema

MASK_EDITOR_FILE_PREFIX = "clipspace-"  # of every file that the MaskEditor saves
QUANTIZATION_TOLERANCE = 2.5 / 255


def is_file_alpha(hidden: io.HiddenHolder) -> bool:
    """Return whether the node's `mask` is the alpha of a loaded file that the MaskEditor did not save."""
    source = hidden.prompt[hidden.prompt[hidden.unique_id]["inputs"]["mask"][0]]
    filename = source["inputs"].get("image")
    return (
        source["class_type"] != "LoadImageMask"
        and isinstance(filename, str)
        and MASK_EDITOR_FILE_PREFIX not in filename
    )


def iterate_uploads(size: Size, require_alpha: bool = False) -> Iterator[torch.Tensor]:
    """Yield the uploaded and pasted images of `size` as RGBA [1, H, W, 4], excluding the MaskEditor's files."""
    input_directory = Path(folder_paths.get_input_directory())
    for path in sorted([*input_directory.iterdir(), *input_directory.glob("pasted/*")]):
        check_cancellation()
        with suppress(OSError, Image.DecompressionBombError), Image.open(path) as file:
            is_candidate = MASK_EDITOR_FILE_PREFIX not in path.name and (
                file.has_transparency_data or not require_alpha
            )
            if is_candidate and sorted(file.size) == sorted(size):
                oriented_image = ImageOps.exif_transpose(file)
                if oriented_image.size == size[::-1]:
                    yield torch.from_numpy(np.array(oriented_image.convert("RGBA")))[None] / 255


def find_original_transparency(image: torch.Tensor, mask: torch.Tensor) -> torch.Tensor | None:
    """Return 1 - alpha [1, H, W] of the uploaded cutout on which `mask` was painted.

    The MaskEditor merges the alpha into the mask and does not record the source file, so the file is identified by
    comparing its pixels with `image`. Return None if no cutout matches, or if an opaque upload also matches.
    """
    size, rgb, merged_mask = Size.from_image(image), image[..., :3].cpu(), mask.cpu()
    if len(image) > 1 or mask.shape != (1, *size):
        return None

    def find_different_pixels(rgba: torch.Tensor) -> torch.Tensor:
        return (rgba[..., :3] - rgb).abs().amax(-1) > QUANTIZATION_TOLERANCE

    def is_source_cutout(rgba: torch.Tensor) -> bool:
        # A browser may set fully transparent pixels to black.
        transparency, is_blackened = 1 - rgba[..., 3], (rgba[..., 3] == 0) & (rgb.amax(-1) < QUANTIZATION_TOLERANCE)
        is_mismatch = find_different_pixels(rgba) & ((transparency == 0) | (transparency == 1)) & ~is_blackened
        return bool(
            transparency.any() and (transparency < merged_mask + QUANTIZATION_TOLERANCE).all() and not is_mismatch.any()
        )

    cutout = next(filter(is_source_cutout, iterate_uploads(size, require_alpha=True)), None)
    if cutout is None:
        return None
    # JPEG decoders differ slightly, so an opaque upload matches if over 90% of the pixels in each region do.
    is_transparent, opaque_uploads = (
        cutout[..., 3] < 1,
        (rgba for rgba in iterate_uploads(size) if rgba[..., 3].min() == 1),
    )
    if any(
        max(find_different_pixels(rgba)[region].float().mean() for region in (is_transparent, ~is_transparent)) < 0.1
        for rgba in opaque_uploads
    ):
        return None
    return (1 - cutout[..., 3]).to(mask)


def attach_alpha(image: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return `image` [B, H, W, C] as RGBA, with 1 - `mask` resized and quantized to 8 bits as its alpha."""
    masks, size = mask.reshape(-1, *mask.shape[-2:]), Size.from_image(image)
    results = torch.from_numpy(np.empty((len(image), *size, 4), np.float32))
    for index, result in enumerate(track_progress(results)):
        result[..., :3] = image[index, ..., :3]
        alpha = 1 - resize_tensor(get_batch_item(masks, index)[..., None], size)
        # Save Image truncates to 8 bits, so the rounding error of 1 - (1 - alpha) could lose one level.
        result[..., 3:] = alpha.mul_(255).round_().clamp_(0, 255).div_(255)
    return results.to(image.dtype)


class MaskOrAlpha(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        node_schema = build_schema(
            cls,
            "Edit/Mask or Alpha",
            "Passes on a mask that was painted on Load Image, and gives a file's own transparency back to the picture.",
            inputs=[
                io.Image.Input("image", tooltip="From Load Image."),
                io.Mask.Input("mask", tooltip="From the same Load Image."),
                io.Combo.Input(
                    "read_as",
                    ["auto", "mask", "alpha"],
                    tooltip="`auto` reads what the MaskEditor saved as a mask, and any other file's as alpha.",
                ),
            ],
            outputs=[io.Image.Output(display_name="image"), io.Mask.Output(display_name="mask")],
        )
        node_schema.hidden = [io.Hidden.prompt, io.Hidden.unique_id]
        return node_schema

    @classmethod
    @show_progress
    def execute(cls, image: torch.Tensor, mask: torch.Tensor, read_as: str) -> io.NodeOutput:
        placeholder_mask = torch.zeros(1, 64, 64)  # Load Image's placeholder
        # A uniform, low-valued mask is not empty here: it is partial transparency.
        if parse_optional_masks(mask, "mask") is None and is_empty_mask(mask):
            return io.NodeOutput(image, placeholder_mask)
        if read_as == "mask":
            return io.NodeOutput(image, mask)
        image = validate_images(image, "image")
        if read_as == "alpha" or is_file_alpha(cls.hidden):
            parse_masks_for_images(mask, image, "mask", "image")
            return io.NodeOutput(attach_alpha(image, mask), placeholder_mask)
        if (transparency := find_original_transparency(image, mask)) is None:
            return io.NodeOutput(image, mask)
        user_mask = mask * (mask > transparency + QUANTIZATION_TOLERANCE)
        return io.NodeOutput(attach_alpha(image, transparency), user_mask if user_mask.any() else placeholder_mask)
