"""A miniature of Qwen Image 2.1: ComfyUI's network at a small width, with its causal prefix. It needs ComfyUI 0.37."""

from collections.abc import Sequence

import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher
from safetensors.torch import load_file

from ...families.conditioning import Conditioning
from .loading import WEIGHTS_DIRECTORY, build_model
from .transformer import LATENT_CHANNELS, VOCABULARY, PackedLatents, encode_one_hot

CAUSAL_TRANSFORMER_CONFIG = {
    "image_model": "qwen_image21",
    "in_channels": LATENT_CHANNELS,
    "out_channels": LATENT_CHANNELS,
    "num_layers": 6,
    "num_attention_heads": 4,
    "attention_head_dim": 32,
    "context_in_dim": len(VOCABULARY),
    "axes_dims_rope": (4, 14, 14),
}
ROPE_THETA = 100  # the network's 10,000 would leave most frequencies unused on an 8x8 grid


def load_causal_transformer(dtype: torch.dtype = torch.float32) -> ModelPatcher:
    config = comfy.supported_models.QwenImage21(CAUSAL_TRANSFORMER_CONFIG)
    config.latent_format = PackedLatents()
    model = build_model(config, dtype)
    network = model.model.diffusion_model
    network.load_state_dict(load_file(WEIGHTS_DIRECTORY / "causal-transformer.safetensors"))
    network.pe_embedder.theta = ROPE_THETA
    return model


class PrefixWordEncoder:
    """The causal miniature's text encoder. It reads no pixels, but places each image's tokens before the words."""

    def tokenize(self, text: str, images: Sequence[torch.Tensor] = (), **_: object) -> tuple[str, int]:
        return text, len(images)

    def encode_from_tokens_scheduled(self, tokens: tuple[str, int]) -> Conditioning:
        text, image_count = tokens
        extras = {"image_slots": [0] * image_count} if image_count else {}
        return [(encode_one_hot(text)[None], {"pooled_output": None} | extras)]
