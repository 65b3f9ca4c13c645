"""Reading MASK inputs in the shapes, ranges and black levels in which they really arrive."""

import torch
from torch.nn import functional

from .geometry import Size
from .mask_normalization import MASK_THRESHOLD
from .progress import check_cancellation
from .validation import CHECK_SOURCE_HINT, validate_batch_size, validate_finite

MAX_BLACK_LEVEL = 20 / 255  # limited-range video has its black at 16
NOISE_BLOCK_SIZE = 16


def parse_masks(masks: torch.Tensor, name: str) -> torch.Tensor:
    """Return the input `name`, shaped HW, BHW or B1HW, as [B, H, W] with white at 1 and background at exactly 0."""
    if masks.numel() == 0 or not (masks.ndim in (2, 3) or (masks.ndim == 4 and masks.shape[1] == 1)):
        raise ValueError(f"`{name}` has the shape {tuple(masks.shape)}, which is not a mask. Connect a MASK output.")
    masks = masks.reshape(-1, *masks.shape[-2:]).float()
    black, white = (torch.stack(ends)[:, None, None] for ends in zip(*(mask.aminmax() for mask in masks), strict=True))
    validate_finite(white - black, name, CHECK_SOURCE_HINT)
    if white.max() > 2:  # 0 to 255
        masks, black = masks / 255, black / 255
    black = black.clamp(min=0) * (black <= MAX_BLACK_LEVEL)
    masks = (masks - black) / (1 - black) if black.any() else masks
    noise_floors = torch.tensor([estimate_noise_floor(mask) for mask in masks], device=masks.device)[:, None, None]
    return masks.masked_fill(masks <= noise_floors, 0) if noise_floors.any() else masks


def estimate_noise_floor(mask: torch.Tensor) -> float:
    """Return the value up to which [H, W] `mask` is background noise, or 0 if it has none above `MASK_THRESHOLD`.

    Noise is a local maximum of at most `MAX_BLACK_LEVEL`. The tail of a fade has none, since it rises monotonically.
    """
    check_cancellation()
    # All whole blocks are reduced in one call, since each threaded call can wait for a time slice on a busy CPU.
    whole_height = (len(mask) - 1) // NOISE_BLOCK_SIZE * NOISE_BLOCK_SIZE
    blocks = mask[:whole_height].unflatten(0, (-1, NOISE_BLOCK_SIZE))
    row_maxima = torch.cat([blocks.amax(1), mask[whole_height:].amax(0, keepdim=True)])
    maxima = functional.max_pool2d(row_maxima[None], (1, NOISE_BLOCK_SIZE), ceil_mode=True)
    is_faint = (maxima > MASK_THRESHOLD) & (maxima <= MAX_BLACK_LEVEL)
    noise = maxima[is_faint & (maxima == functional.max_pool2d(maxima, 3, 1, 1))]
    is_faint_stroke = maxima.amax() <= MAX_BLACK_LEVEL and is_faint.float().mean() < 0.5
    return 0 if is_faint_stroke or not len(noise) else float(noise.amax()) + MASK_THRESHOLD


def parse_masks_for_images(masks: torch.Tensor, images: torch.Tensor, name: str, images_name: str) -> torch.Tensor:
    """Parse `masks` and check them against `images`. They keep their own resolution."""
    return validate_mask_shape(parse_masks(masks, name), images, name, images_name)


def parse_optional_masks(masks: torch.Tensor | None, name: str) -> torch.Tensor | None:
    """Parse `masks`, or return None if the input is unconnected or empty."""
    return None if masks is None or is_empty_mask(masks := parse_masks(masks, name)) else masks


def validate_mask_shape(masks: torch.Tensor, images: torch.Tensor, name: str, images_name: str) -> torch.Tensor:
    """Return parsed `masks` if their aspect ratio and batch size match those of `images`."""
    size, image_size = Size(*masks.shape[1:]), Size.from_image(images)
    if not size.has_same_aspect_ratio(image_size):
        raise ValueError(
            f"`{name}` is {size} but `{images_name}` is {image_size}, a different shape. "
            "Paint the mask on that image, or resize and crop both alike."
        )
    if len(images) > 1:
        validate_batch_size(name, len(masks), images_name, len(images))
    return masks


def validate_nonempty_masks(masks: torch.Tensor, name: str, hint: str) -> None:
    for index, mask in enumerate(masks):
        if is_empty_mask(mask):
            raise ValueError(f"{f'Mask {index + 1} of ' * (len(masks) > 1)}`{name}` is empty. {hint}")


def is_empty_mask(parsed_masks: torch.Tensor) -> bool:
    return bool(parsed_masks.amax() <= MASK_THRESHOLD)


def is_placeholder(masks: torch.Tensor) -> bool:
    """Whether `masks` is the 64x64 of zeros that Load Image gives for a file without alpha."""
    return masks.shape[-2:] == (64, 64) and is_empty_mask(masks)
