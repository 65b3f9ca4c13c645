"""Restore Photo: the full-resolution background, with the subject and the light that a model painted around it."""

import numpy as np
import torch

from ...core.arrays import sum_channels
from ...core.batches import copy_images
from ...core.compositing import alpha_blend
from ...core.conversion import to_array, to_rgb_array
from ...core.dynamic_range import clip_highlights, find_peak
from ...core.filters import tent_blur
from ...core.geometry import Size
from ...core.masks import find_bounding_box
from ...core.morphology import dilate_mask, erode_mask
from ...core.progress import track_progress
from ...core.types import Array, BoolMask
from ...core.validation import validate_finite, validate_images
from .log_domain import LOG_OFFSET
from .placement import ProductPlacement
from .registration import align_to_canvas
from .relighting import apply_gain_with_rolloff, estimate_subject_illumination
from .shadow_extraction import estimate_illumination_change

HALO_RADIUS = 1  # panel pixels on each side of the subject's outline, where a model mixes it with the background


def restore_photos(
    results: torch.Tensor, products: tuple[ProductPlacement, ...], shadow_strength: float, relight_strength: float
) -> tuple[torch.Tensor, ...]:
    """Return the images, subject masks, shadows and reflections. Each of `products` has an equal run of `results`.

    Outside its subject mask, an image is the background times the shadow, plus the reflection.
    """
    results = validate_results(results, products)
    images = copy_images([product.background for product in products], len(results))
    shape = (*images.shape[:3], 3)
    masks, shadows, reflections = (
        np.zeros(shape[:3], np.float32),
        copy_images([np.ones(shape[1:], np.float32)], len(results)),
        np.zeros(shape, np.float32),
    )
    for index, result in enumerate(track_progress(results)):
        product = products[index * len(products) // len(results)]
        aligned = align_to_canvas(to_rgb_array(clip_highlights(to_array(result))), product)
        transfer_shadow(images[index], shadows[index], reflections[index], product, aligned, shadow_strength)
        composite_subject(images[index], masks[index], product, aligned, relight_strength)
    return tuple(map(torch.from_numpy, (images, masks, shadows, reflections)))


def validate_results(results: torch.Tensor, products: tuple[ProductPlacement, ...]) -> torch.Tensor:
    """Return `results` as [B, H, W, 3 or 4] if their count and aspect ratio match `products`."""
    results, placement = validate_images(results, "image"), products[0].placement
    if not placement.is_plausible_output_size(size := Size.from_image(results)) or len(results) % len(products):
        raise ValueError(
            f"`image` has {len(results)} images of {size} but `staging` describes {len(products)} of "
            f"{placement.panel_size}. Connect the whole painted crop, at any size, and the Place on Photo that made it."
        )
    validate_finite(results, "image")
    return results


def split_shadow_and_reflection(
    log_gain: Array, background: Array, subject_mask: BoolMask, subject_length: float
) -> tuple[Array, Array]:
    """Split [H, W, 3] `log_gain` into a multiplicative attenuation of `background` and an additive reflection."""
    background = np.where(subject_mask[..., None], tent_blur(background, subject_length / 16), background)
    change: Array = (background + LOG_OFFSET) * np.expm1(log_gain)
    loss: Array = np.maximum(-change, 0)
    radius = subject_length / 48
    # A black pixel shows no shadow, so it takes its neighbors' attenuation, or the shadow layer would have holes.
    local_loss, local_level = (tent_blur(sum_channels(values), radius) for values in (loss, background))
    local_attenuation: Array = local_loss / (local_level + 1e-4)
    darkness: Array = np.maximum(2 * LOG_OFFSET - background, 0) * log_gain.any(-1, keepdims=True)
    loss += darkness * local_attenuation[..., None]
    return loss / (background + darkness + 1e-6), np.maximum(change, 0)


def transfer_shadow(
    image: Array, shadow: Array, reflection: Array, product: ProductPlacement, aligned: Array, strength: float
) -> None:
    """Write the `shadow` and `reflection` layers of the `aligned` result, and apply them to `image` in place."""
    placement, length = product.placement, product.subject_length
    subject_mask = dilate_mask(product.canvas_alpha > 0.3, HALO_RADIUS)
    log_gain = strength * estimate_illumination_change(
        product.canvas, aligned, subject_mask, product.normalized_distance, length
    )
    if box := find_bounding_box(log_gain[placement.destination_box.slices].any(-1), placement.source_box.size):
        box = box.translate(placement.source_box.top, placement.source_box.left)
        attenuation, addition = split_shadow_and_reflection(log_gain, product.background_panel, subject_mask, length)
        rgb, shadow, reflection = (layer[box.slices][..., :3] for layer in (image, shadow, reflection))
        product.upsample_from_panel(addition, box).clip(0, 1, out=reflection)
        product.upsample_from_panel(attenuation, box).clip(0, 1, out=shadow)
        rgb *= np.subtract(1, shadow, out=shadow)
        rgb += reflection
        np.minimum(rgb, find_peak(product.background), out=rgb)


def composite_subject(image: Array, mask: Array, product: ProductPlacement, aligned: Array, strength: float) -> None:
    """Composite the subject over `image` in place, relit by `strength`, and write its alpha to [H, W] `mask`."""
    subject, foreground = product.subject, product.subject.rgb
    if strength:
        interior, length = erode_mask(product.canvas_alpha >= 0.99, HALO_RADIUS), product.subject_length
        log_gain = estimate_subject_illumination(product.background, product.canvas, aligned, interior, length)
        gain = product.upsample_from_panel(np.exp(strength * log_gain), subject.box)
        foreground = apply_gain_with_rolloff(foreground, gain, find_peak(product.background, foreground))
    rgb, alpha = np.split(image[subject.box.slices], [3], -1)
    alpha_blend(rgb, foreground, subject.alpha, out=rgb)
    alpha_blend(alpha, 1, subject.alpha, out=alpha)
    mask[subject.box.slices] = subject.alpha
