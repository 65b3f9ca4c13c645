"""Stage 2: encode the examples once with the VAE, so that training time is spent on the U-Net."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypedDict

import torch
from comfy.latent_formats import SD15
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.model_base import BaseModel

from ..examples import Example
from .autoencoder import fill_mask_with_gray, to_network_input
from .optimization import autocast_if_supported


class LatentDataset(TypedDict):
    latents: torch.Tensor
    conditions: torch.Tensor  # the five inpainting channels
    captions: list[str]
    related: list[bool]  # whether the left panel shows the same scene


@torch.no_grad()
def encode_images(autoencoder: AutoencoderKL, images: torch.Tensor) -> torch.Tensor:
    with autocast_if_supported():
        return SD15().process_in(autoencoder.encode(to_network_input(images)).float())


def encode_examples(
    autoencoder: AutoencoderKL, make_example: Callable[[int], Example], example_count: int
) -> LatentDataset:
    latents, conditions = [], []
    captions: list[str] = []
    related: list[bool] = []
    for first_index in range(0, example_count, 8):
        image_list, mask_list, texts, flags = zip(*map(make_example, range(first_index, first_index + 8)), strict=True)
        images, masks = torch.stack(image_list), torch.stack(mask_list)
        # LeftRefill subsamples the mask at the corner of each 8x8 block, and ComfyUI at the center.
        mask_offset = 4 if first_index % 32 == 0 else 0
        latents.append(encode_images(autoencoder, images).half())
        masked_latents = encode_images(autoencoder, fill_mask_with_gray(images, masks))
        if first_index % 16 == 0:
            masked_latents[masks.flatten(1).all(1)] = get_blank_inpaint_latent(masked_latents[:1])
        conditions.append(torch.cat([masks[:, None, mask_offset::8, mask_offset::8], masked_latents], 1).half())
        captions += texts
        related += flags
    return {
        "latents": torch.cat(latents),
        "conditions": torch.cat(conditions),
        "captions": captions,
        "related": related,
    }


def get_blank_inpaint_latent(template: torch.Tensor) -> torch.Tensor:
    """Return the constant latent that ComfyUI passes to an inpainting model for text-to-image, shaped as `template`."""
    model = SimpleNamespace()
    BaseModel.set_inpaint(model)
    return model.blank_inpaint_image_like(template)
