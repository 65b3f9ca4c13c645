"""Encoding a canvas and its mask into a checkpoint's inpainting inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from einops import repeat
from torch.nn import functional

from ..imaging.core.compositing import NEUTRAL_GRAY
from ..imaging.core.progress import track_progress
from ..imaging.core.push_pull import push_pull_fill_batch
from .conditioning import REFERENCE_LATENTS_KEY, Conditioning, Extras, Latent
from .family import FLUX_FILL_PRESET, is_flux_fill


@dataclass(frozen=True, eq=False)
class InpaintingInputs:
    conditioning: dict[str, torch.Tensor]
    latent: Latent
    references: tuple[torch.Tensor, ...] = ()  # appended to a prompt's existing reference latents
    guidance: float | None = None  # default for a prompt that sets no guidance
    reference_method: str | None = None  # default for a prompt that sets no position encoding for `references`
    check_extras: Callable[[Extras], None] | None = None  # validates a prompt that must already have its references

    def apply_to_prompts(self, positive: Conditioning, negative: Conditioning) -> tuple[Conditioning, Conditioning]:
        positive, negative = (
            [(embedding, self.extend_extras(extras)) for embedding, extras in prompt] for prompt in (positive, negative)
        )
        return positive, negative

    def extend_extras(self, extras: Extras) -> Extras:
        if self.check_extras is not None:
            self.check_extras(extras)
        extras = extras | self.conditioning
        if self.references:
            extras[REFERENCE_LATENTS_KEY] = [*extras.get(REFERENCE_LATENTS_KEY, ()), *self.references]
            if self.reference_method is not None:
                extras.setdefault("reference_latents_method", self.reference_method)
        if self.guidance is not None:
            extras.setdefault("guidance", self.guidance)
        return extras


def encode_inpainting(
    model: ModelPatcher, vae: VAE, canvas: torch.Tensor, mask: torch.Tensor, denoise: float
) -> InpaintingInputs:
    """Encode `canvas` [B, H, W, 3] and `mask` [B, H, W] (1 = inpaint) for `model`.

    The VAE runs once, except for an inpainting model at `denoise` < 1, whose initial latent is the unmasked canvas.
    """
    inpaint_mask = mask[..., None] > 0
    takes_latent_mask = "masked_image" in model.model.concat_keys
    takes_pixel_mask = is_flux_fill(model.model.diffusion_model)

    if not (takes_latent_mask or takes_pixel_mask):
        # Extrapolate into the mask: the VAE would spread a gray fill into the latent pixels that the sampler preserves.
        image = canvas if denoise < 1 else torch.where(inpaint_mask, push_pull_fill_batch(canvas, 1 - mask), canvas)
        initial_latent = encode_images(vae, image)
        noise_mask = functional.adaptive_max_pool2d(mask[:, None], initial_latent.shape[-2:])
        if initial_latent.ndim == 5:
            noise_mask = noise_mask[:, :, None]
        return InpaintingInputs({}, {"samples": initial_latent, "noise_mask": noise_mask})

    masked_latent = encode_images(vae, canvas.masked_fill(inpaint_mask, NEUTRAL_GRAY))
    # LeftRefill samples the mask at each latent pixel's corner; ComfyUI's resize would sample it at the center.
    concat_mask = (
        functional.interpolate(mask[:, None], masked_latent.shape[-2:]) if takes_latent_mask else mask[:, None]
    )
    initial_latent = encode_images(vae, canvas) if denoise < 1 else torch.zeros_like(masked_latent)
    conditioning = {"concat_latent_image": masked_latent, "concat_mask": concat_mask}
    return InpaintingInputs(
        conditioning, {"samples": initial_latent}, guidance=FLUX_FILL_PRESET.guidance if takes_pixel_mask else None
    )


def encode_images(vae: VAE, images: torch.Tensor) -> torch.Tensor:
    # A video VAE would treat the batch as the frames of one video.
    batches = images.split(1) if vae.latent_dim == 3 else [images]
    return torch.cat([vae.encode(batch) for batch in track_progress(batches, 0.5)]).float()


def dilate_thin_regions(masks: torch.Tensor, vae: VAE) -> torch.Tensor:
    """Expand thin regions of `masks` [B, H, W], such as wires and scratches, to the latent pixels that they cross.

    A model samples the mask once per latent pixel, so it would otherwise preserve the gray-filled line as content.
    """
    downscale_factor = vae.spacial_compression_encode()
    coverage = functional.avg_pool2d(masks, downscale_factor)
    is_near_full_coverage = functional.max_pool2d(coverage, 5, 1, 2) == 1
    is_thin = (coverage > 0) & ~is_near_full_coverage
    return masks.masked_fill(repeat(is_thin, "b h w -> b (h y) (w x)", y=downscale_factor, x=downscale_factor), 1)
