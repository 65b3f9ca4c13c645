"""A miniature of Flux.2: ComfyUI's Flux network at a small width, on the miniature VAE's latents packed 2x2."""

import comfy.latent_formats
import comfy.model_base
import comfy.sd
import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher
from safetensors.torch import load_file

from ...families.conditioning import Conditioning
from .loading import WEIGHTS_DIRECTORY, build_model
from .networks import VAE_CONFIG, VAE_LAYERS
from .scenes import FLOOR_COLORS, PATTERNS, SHAPES, SOLID_COLORS

LATENT_CHANNELS, DOWNSCALE_FACTOR = 16, 16
LATENT_GAIN = 2  # relative to the U-Net's latents; gives unit variance, as Flux.2's latents have
VOCABULARY = (*SOLID_COLORS, *SHAPES, *PATTERNS, *FLOOR_COLORS)
PROMPT_LENGTH = 4  # a caption has one word of each kind
TRANSFORMER_CONFIG = {
    "image_model": "flux2",
    "in_channels": LATENT_CHANNELS,
    "out_channels": LATENT_CHANNELS,
    "patch_size": 1,
    "hidden_size": 128,
    "num_heads": 4,
    "depth": 2,
    "depth_single_blocks": 5,
    "mlp_ratio": 3.0,
    "axes_dim": [4, 12, 12, 4],
    "theta": 100,
    "context_in_dim": len(VOCABULARY),
    "vec_in_dim": None,
    "qkv_bias": False,
    "guidance_embed": False,
    "global_modulation": True,
    "mlp_silu_act": True,
    "ops_bias": False,
    "default_ref_method": "index",
    "ref_index_scale": 10.0,
    "txt_ids_dims": [3],
}


class PackedLatents(comfy.latent_formats.LatentFormat):
    latent_channels, spacial_downscale_ratio = LATENT_CHANNELS, DOWNSCALE_FACTOR
    scale_factor = LATENT_GAIN * comfy.latent_formats.SD15().scale_factor


class MiniatureFlux2(comfy.supported_models.Flux2):
    latent_format = PackedLatents

    def get_model(self, state_dict: object, prefix: str = "", device: object = None) -> comfy.model_base.Flux:
        """Use Flux's wrapper: Flux.2's pads the prompt to 512 tokens, eight times the token count of a 128 px image."""
        return comfy.model_base.Flux(self, device=device)


def encode_one_hot(caption: str) -> torch.Tensor:
    word_indices = [VOCABULARY.index(word) for word in caption.split() if word in VOCABULARY][:PROMPT_LENGTH]
    prompt = torch.zeros(PROMPT_LENGTH, len(VOCABULARY))
    prompt[range(len(word_indices)), word_indices] = 1
    return prompt


class WordEncoder:
    """The transformer's text encoder: one one-hot token for each word in `VOCABULARY`."""

    def tokenize(self, text: str, **_: object) -> str:
        return text

    def encode_from_tokens_scheduled(self, text: str) -> Conditioning:
        return [(encode_one_hot(text)[None], {"pooled_output": None})]


def load_transformer(dtype: torch.dtype = torch.float32) -> ModelPatcher:
    config = MiniatureFlux2(TRANSFORMER_CONFIG)
    model = build_model(config, dtype)
    weights = config.process_unet_state_dict(load_file(WEIGHTS_DIRECTORY / "transformer.safetensors"))
    model.model.diffusion_model.load_state_dict(weights)
    return model


def load_packed_vae() -> comfy.sd.VAE:
    """Return the miniature VAE with Flux.2's 2x2 latent packing and batch norm. The batch norm is an identity."""
    norm = torch.nn.BatchNorm2d(LATENT_CHANNELS, affine=False).state_dict(prefix="bn.")
    config = VAE_CONFIG | {"ddconfig": VAE_LAYERS | {"batch_norm_latent": True}}
    vae = comfy.sd.VAE(load_file(WEIGHTS_DIRECTORY / "vae.safetensors") | norm, config={"params": config})
    vae.latent_channels, vae.downscale_ratio, vae.upscale_ratio = LATENT_CHANNELS, DOWNSCALE_FACTOR, DOWNSCALE_FACTOR
    return vae
