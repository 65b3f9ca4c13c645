"""The change of illumination between a canvas and a model's result, separated from resynthesized texture.

The log ratio of the two is denoised by wavelet shrinkage on a Laplacian stack. Each band's noise level is measured
away from the subject's shadow, where any difference is resynthesis.
"""

import numpy as np

from ...core.arrays import apply_linear_ramp, compute_squared_norm, multiply_channels, sum_channels
from ...core.filters import decompose_into_bands, tent_blur
from ...core.morphology import compute_distance_transform, dilate_mask, select_components_by_seed
from ...core.types import Array, BoolMask
from .hallucination_mask import compute_reflection_area, detect_hallucinated_objects
from .log_domain import apply_masked_tent_blur, compute_log_chromaticity, fill_nearest_then_push_pull, to_log_rgb

MIN_LOG_CHANGE = 0.012  # a smaller change of illumination is not transferred
NOISE_QUANTILE = 0.95  # of a band's local energy in the noise sample: its shrinkage threshold
FULL_PASS_GAIN = 0.3  # finer bands pass in full where a band's shrinkage gain reaches this
MIN_SEED_STRENGTH = 1.7  # times the noise level; a shadow must reach it somewhere beside its subject
MAX_TEXTURE_SCALE_FRACTION = 1 / 4  # of the subject's length; a coarser band may be its shadow, and is not shrunk
MAX_BOUNCE_LIGHT = 0.02  # the log gain by which a subject may brighten the background outside its reflection
MIN_PIXEL_COUNT = 16  # for any statistic


def compute_rms(log_rgb: Array) -> Array:
    return np.sqrt(compute_squared_norm(log_rgb) / 3)


def find_unshadowed_area(
    change: Array, search_mask: BoolMask, subject_mask: BoolMask, subject_length: float
) -> BoolMask:
    """Return `search_mask` without a coarse estimate of the shadow and reflection, or raise if too little remains."""
    if search_mask.any():
        strength = compute_rms(apply_masked_tent_blur(change, search_mask, subject_length / 24))
        is_changed = search_mask & (strength > max(2.5 * np.median(strength[search_mask]), MIN_LOG_CHANGE))
        shadow_mask = select_components_by_seed(is_changed | subject_mask, subject_mask) & is_changed
        search_mask = search_mask & ~dilate_mask(shadow_mask, round(subject_length / 24) + 1)
    if search_mask.sum() < MIN_PIXEL_COUNT:
        raise ValueError(
            "All of the subject's surroundings changed in `image`, so its shadow cannot be separated from them. "
            "Lower the sampler's `denoise`, or raise Place on Photo's `reach`."
        )
    return search_mask


def shrink_bands(
    log_canvas: Array, change: Array, background_mask: BoolMask, noise_sample_mask: BoolMask, subject_length: float
) -> Array:
    """Denoise [H, W, 3] `change` in `background_mask` by a local Wiener gain on each band of its Laplacian stack.

    `noise_sample_mask` is the part of the background in which the illumination did not change.
    """

    def compute_local_energy(band: Array, mask: BoolMask, radius: int) -> Array:
        return apply_masked_tent_blur(compute_squared_norm(band), mask, radius)

    radii = [2**level for level in range(max(1, round(np.log2(subject_length))))]
    texture_bands, change_bands = (decompose_into_bands(x, background_mask, radii) for x in (log_canvas, change))
    noise_bands, log_gain = decompose_into_bands(change, noise_sample_mask, radii), np.zeros_like(change)
    for radius, texture, band, noise in zip(radii, texture_bands, change_bands, noise_bands, strict=False):
        # Texture of the canvas that the result lacks is not a change of illumination, so it is regressed out.
        texture_energy = compute_local_energy(texture, background_mask, 4 * radius + 2) + 1e-7
        covariance = apply_masked_tent_blur(sum_channels(band * texture), background_mask, 4 * radius + 2)
        noise_level, texture_level = (np.median(compute_squared_norm(x)[noise_sample_mask]) for x in (noise, texture))
        lost_fraction = min(1, noise_level / (texture_level + 1e-7)) * np.clip(-covariance / texture_energy, 0, 1)
        band, noise = band + (lost_texture := multiply_channels(texture, lost_fraction)), noise + lost_texture
        if radius > MAX_TEXTURE_SCALE_FRACTION * subject_length:
            log_gain = log_gain + band
            continue
        noise_energy = compute_local_energy(noise, noise_sample_mask, radius + 1)[noise_sample_mask]
        relative_texture = np.clip(texture_energy / texture_energy[noise_sample_mask].mean(), 1, 2)
        threshold = np.quantile(noise_energy, NOISE_QUANTILE) * relative_texture
        # Chromaticity must exceed the threshold by itself, since a VAE leaves color fringes on edges.
        chroma = compute_log_chromaticity(band)
        gain, chroma_gain = (
            np.maximum(1 - threshold / (compute_local_energy(x, background_mask, radius + 1) + 1e-9), 0)
            for x in (band, chroma)
        )
        # A shadow's edge appears in every coarser band too, and a speckle of texture does not.
        finer_bands = multiply_channels(log_gain, apply_linear_ramp(gain, 0, FULL_PASS_GAIN))
        log_gain = finer_bands + multiply_channels(band - chroma, gain) + multiply_channels(chroma, chroma_gain)
    return log_gain + next(change_bands)


def limit_bounce_light(log_gain: Array, subject_mask: BoolMask, subject_length: float) -> Array:
    """Limit the channel mean of [H, W, 3] `log_gain` to `MAX_BOUNCE_LIGHT` outside the subject's reflection."""
    reflection_area = compute_reflection_area(subject_mask, subject_length).astype(np.float32)
    excess = np.maximum(sum_channels(log_gain) / 3 - MAX_BOUNCE_LIGHT, 0)
    return log_gain - (excess * (1 - tent_blur(reflection_area, subject_length / 48)))[..., None]


def estimate_illumination_change(
    canvas: Array, result: Array, subject_mask: BoolMask, normalized_distance: Array, subject_length: float
) -> Array:
    """Return the [H, W, 3] log gain from `canvas` to the aligned `result`, exactly 0 where nothing changed.

    It is confined to where `normalized_distance` is below 1. `subject_length` is in pixels.
    """
    log_canvas, inpaint_mask = to_log_rgb(canvas), ~subject_mask & (normalized_distance < 1)
    change = to_log_rgb(result) - log_canvas
    if inpaint_mask.sum() < MIN_PIXEL_COUNT:
        return np.zeros_like(change)
    # An inpainting model gives its whole mask a color cast, which is measured on the half farther from the subject.
    change -= np.median(change[inpaint_mask & (normalized_distance >= np.median(normalized_distance[inpaint_mask]))], 0)
    background_mask = ~subject_mask & ~detect_hallucinated_objects(log_canvas, change, subject_mask, subject_length)
    noise_sample_mask = find_unshadowed_area(change, inpaint_mask & background_mask, subject_mask, subject_length)
    log_gain = shrink_bands(log_canvas, change, background_mask, noise_sample_mask, subject_length)
    log_gain = limit_bounce_light(fill_nearest_then_push_pull(log_gain, background_mask), subject_mask, subject_length)

    # Hysteresis thresholding keeps the change that is connected to a strong seed beside the subject.
    strength = (rms := compute_rms(log_gain)) / max(MIN_LOG_CHANGE, np.quantile(rms[noise_sample_mask], 0.8))
    is_adjacent = background_mask & (compute_distance_transform(subject_mask) < subject_length / 8 + 2)
    seeds = is_adjacent & (strength > MIN_SEED_STRENGTH)
    shadow_mask = select_components_by_seed((normalized_distance < 1) & (strength > 1), seeds)
    falloff = apply_linear_ramp(-compute_distance_transform(shadow_mask), -subject_length / 4, 0) ** 2
    weight = falloff * apply_linear_ramp(strength, 0.3, 1.2) * apply_linear_ramp(1 - normalized_distance, 0, 0.15)
    return log_gain * weight[..., None]
