"""Test doubles for instruction-editing transformers: narrow real networks with random weights, and stub encoders."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.utils import common_upscale
from torch.nn.functional import avg_pool2d, interpolate, pad, pixel_shuffle, pixel_unshuffle

from ..families.conditioning import Conditioning, Extras
from ..families.family import get_context_dim
from .random_models import NARROW_CONTEXT_DIM, build_random_model

THUMBNAIL_DOWNSCALE_FACTOR = 4  # a latent has too few channels to store every pixel
INSTRUCTION_MODELS = {"qwen": 8, "klein": 16, "flux2": 16, "kontext": 8}  # VAE downscale factor by model
type StubTokens = dict[str, list[list[tuple[int, float]]]]


@dataclass(frozen=True)
class NoiseTextEncoder:
    """A stub for a language-model text encoder, which ComfyUI can build only at full size (billions of parameters)."""

    context_dim: int = NARROW_CONTEXT_DIM

    def tokenize(self, text: str, **_: object) -> str:
        return text

    def encode_from_tokens_scheduled(self, tokens: str) -> list[tuple[torch.Tensor, dict[str, object]]]:
        noise = torch.randn(1, 8, self.context_dim, generator=torch.Generator().manual_seed(len(tokens)))
        return [(noise, {"pooled_output": None})]


@dataclass(frozen=True)
class VisionTextEncoder:
    """A stub for a vision-language encoder. Its output depends on the text, the images and the tokenizer's options."""

    context_dim: int = NARROW_CONTEXT_DIM

    def tokenize(self, text: str, images: Sequence[torch.Tensor] = (), **options: object) -> StubTokens:
        """Return one token for all inputs, and one per image if they are to be replaced, as on Qwen Image 2.1."""
        pixels = [(tuple(image.shape), (255 * image.mean((0, 1, 2))).round().tolist()) for image in images]
        digest = zlib.crc32(repr((text, pixels, sorted(options.items()) if images else None)).encode())
        slot_count = len(images) if options.get("keep_vision") is False else 0
        return {"stub": [[(digest, 1.0), *[(0, 1.0)] * slot_count]]}

    def encode_from_tokens_scheduled(self, tokens: StubTokens, add_dict: Extras | None = None) -> Conditioning:
        (digest, _), *slots = tokens["stub"][0]
        noise = torch.randn(1, 8, self.context_dim, generator=torch.Generator().manual_seed(digest))
        extras = {"image_slots": list(range(1, len(slots) + 1))} if slots else {}
        return [(noise, {"pooled_output": None} | extras | (add_dict or {}))]


@dataclass(frozen=True)
class ThumbnailVAE:
    """A stub VAE whose latent is a downscaled image. Unlike a random VAE, it preserves the image in a round trip."""

    pixels_per_latent: int
    latent_channels: int
    latent_dim: int
    has_alpha: bool = False  # decodes to RGBA, as Qwen Image 2.1's does

    @property
    def block_size(self) -> int:
        """The thumbnail pixels per side of a latent pixel, halved if the latent has too few channels for them."""
        block_size = self.pixels_per_latent // THUMBNAIL_DOWNSCALE_FACTOR
        return block_size if 3 * block_size**2 <= self.latent_channels else block_size // 2

    def spacial_compression_encode(self) -> int:
        return self.pixels_per_latent

    def encode(self, images: torch.Tensor) -> torch.Tensor:
        block_size = self.block_size
        thumbnail = avg_pool2d(images[..., :3].movedim(-1, 1), self.pixels_per_latent // block_size)
        latent = pixel_unshuffle(
            thumbnail[
                ..., : thumbnail.shape[2] // block_size * block_size, : thumbnail.shape[3] // block_size * block_size
            ],
            block_size,
        )
        latent = pad(latent, (0, 0, 0, 0, 0, self.latent_channels - latent.shape[1]))
        return latent[:, :, None] if self.latent_dim == 3 else latent

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        block_size = self.block_size
        thumbnail = pixel_shuffle(
            (latent[:, :, 0] if self.latent_dim == 3 else latent)[:, : 3 * block_size**2], block_size
        )
        images = interpolate(thumbnail, scale_factor=self.pixels_per_latent // block_size, mode="bicubic").clamp(0, 1)
        return pad(images.movedim(1, -1), (0, int(self.has_alpha)), value=1)


def restrict_edit_to_center(step: dict[str, Any]) -> list[torch.Tensor]:
    """Simulate a local edit: replace each prediction with the first reference latent, except in the center."""
    height, width = step["input"].shape[-2:]
    reference, *_ = step["conds"][0][0]["model_conds"]["ref_latents"].cond
    reference_latent = common_upscale(reference.to(step["input"]), width, height, "bilinear", "disabled")
    center_mask = torch.zeros(height, width, dtype=torch.bool, device=reference_latent.device)
    center_mask[3 * height // 8 : 5 * height // 8, 3 * width // 8 : 5 * width // 8] = True
    return [prediction.where(center_mask, reference_latent) for prediction in step["conds_out"]]


def build_random_checkpoint(name: str, **config_overrides: Any) -> tuple[ModelPatcher, NoiseTextEncoder, ThumbnailVAE]:
    """Return (MODEL, CLIP, VAE) for `name`, a key of `INSTRUCTION_MODELS` or "z_image".

    `config_overrides` are passed to `build_random_model`.
    """
    model = build_random_model(name, **config_overrides)
    latent_format, context_dim = model.model.latent_format, get_context_dim(model.model.diffusion_model)
    vae = ThumbnailVAE(INSTRUCTION_MODELS.get(name, 8), latent_format.latent_channels, latent_format.latent_dimensions)
    return model, NoiseTextEncoder(context_dim or NARROW_CONTEXT_DIM), vae


def build_instruction_model(name: str) -> tuple[ModelPatcher, NoiseTextEncoder, ThumbnailVAE]:
    model, clip, vae = build_random_checkpoint(name)
    model.set_model_sampler_pre_cfg_function(restrict_edit_to_center)
    return model, clip, vae
