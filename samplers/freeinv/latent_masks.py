"""Downsampling of a user's mask to a latent's resolution."""

import torch
from torch.nn import functional

from ...imaging.core.batches import map_frames_to_latents
from ...imaging.core.conversion import to_array
from ...imaging.core.geometry import Box, Size
from ...imaging.core.mask_inputs import is_empty_mask, is_placeholder, parse_masks
from ...imaging.core.mask_normalization import normalize_mask
from ...imaging.core.validation import validate_batch_size


def resize_mask_to_latent(masks: torch.Tensor | None, latent: torch.Tensor) -> torch.Tensor | None:
    """Return `masks` in a shape that broadcasts against `latent`, or None for no mask or Load Image's placeholder.

    Max pooling, in space and over the frames that a video VAE merges, preserves thin strokes.
    """
    if masks is None or is_placeholder(masks):
        return None
    masks = parse_masks(masks.flatten(0, 2) if masks.ndim == 5 else masks, "mask")
    if is_empty_mask(masks):
        raise ValueError(
            "`mask` is empty, so nothing could change. Paint it, or disconnect it to find the region automatically."
        )
    mask_size, latent_size = Size(*masks.shape[1:]), Size(*latent.shape[-2:])
    if not mask_size.has_same_aspect_ratio(latent_size):
        raise ValueError(
            f"`mask` is {mask_size}, which does not have the aspect ratio of the {latent_size} latent. "
            "Paint the mask on the source image, or resize and crop both identically."
        )
    downscale_factor = max(1, mask_size.width // latent_size.width)
    # A mask at the image's size is cropped as VAE Encode cropped the image.
    vae_crop = Box.from_vae_crop(mask_size, downscale_factor)
    has_image_size = vae_crop.size == (downscale_factor * latent_size.height, downscale_factor * latent_size.width)
    normalized_masks = (
        torch.from_numpy(normalize_mask(mask[vae_crop.slices] if has_image_size else mask)) for mask in to_array(masks)
    )
    pooled_masks = torch.stack([functional.adaptive_max_pool2d(mask[None], latent_size) for mask in normalized_masks])
    if latent.ndim == 5 and len(latent) == 1 and len(masks) >= latent.shape[2]:
        latent_indices = map_frames_to_latents(len(masks), latent.shape[2])
        return torch.stack([pooled_masks[latent_indices == index].amax(0) for index in range(latent.shape[2])], 1)[None]
    validate_batch_size("mask", len(masks), "latent", len(latent))
    return pooled_masks if latent.ndim == 4 else pooled_masks[:, :, None]
