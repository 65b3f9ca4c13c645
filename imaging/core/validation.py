"""Checks on node inputs, so that a mistake stops the graph before any long work."""

import numpy as np
import torch

from .geometry import Size
from .progress import check_cancellation
from .types import Array

MAX_MEGAPIXELS = 256
CHECK_SOURCE_HINT = "Check the node that made it."
VAE_OVERFLOW_HINT = "A VAE that overflows in half precision does this; start ComfyUI with --fp32-vae."


def validate_images(images: torch.Tensor, name: str) -> torch.Tensor:
    """Return the input `name` as [B, H, W, 3 or 4]. Grayscale becomes RGB."""
    if images.ndim != 4 or images.shape[-1] not in (1, 3, 4) or images.numel() == 0:
        raise ValueError(
            f"`{name}` has the shape {tuple(images.shape)}, which is not a batch of RGB or RGBA images. "
            "Connect an IMAGE output, such as Load Image's."
        )
    size = Size.from_image(images)
    if size.height * size.width > MAX_MEGAPIXELS * 1e6:
        raise ValueError(
            f"`{name}` is {size}, past the limit of {MAX_MEGAPIXELS} megapixels. Crop it or scale it down."
        )
    return images.expand(-1, -1, -1, 3) if images.shape[-1] == 1 else images


def validate_batch_size(name: str, count: int, images_name: str, image_count: int) -> None:
    """Require `count` items of the input `name` to broadcast against `image_count` of the input `images_name`."""
    if count not in (1, image_count):
        raise ValueError(
            f"`{images_name}` has {image_count} images but `{name}` has {count}. Give one, or one for each."
        )


def validate_originals_and_results(originals: torch.Tensor, results: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the inputs `original` and `result` as [B, H, W, 3 or 4], if both are finite and the first broadcasts."""
    originals, results = validate_images(originals, "original"), validate_images(results, "result")
    validate_batch_size("original", len(originals), "result", len(results))
    validate_finite(originals, "original", CHECK_SOURCE_HINT)
    validate_finite(results, "result")
    return originals, results


def validate_finite(values: torch.Tensor | Array, name: str, hint: str = VAE_OVERFLOW_HINT) -> None:
    for item in values if values.ndim == 4 else [values]:
        check_cancellation()
        # NumPy checks arrays, which are mostly small crops, without waking torch's thread pool.
        is_finite = np.isfinite(item) if isinstance(item, np.ndarray) else item.sum(dtype=torch.float32).isfinite()
        if not is_finite.all():
            raise ValueError(f"`{name}` holds NaN or infinite values. {hint}")
