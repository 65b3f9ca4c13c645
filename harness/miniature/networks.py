"""The miniature's configurations, and ComfyUI's network classes instantiated with them."""

import comfy.cldm.cldm
import comfy.ldm.models.autoencoder
import comfy.supported_models
import torch
from comfy.model_base import ModelType

CONTEXT_DIM = 64
CLIP_CONFIG = {"hidden_size": CONTEXT_DIM, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3}

# Fewer than 64 channels would turn GroupNorm(32) into an instance norm, which discards an image's mean color.
VAE_LAYERS = {
    "double_z": True,
    "z_channels": 4,
    "resolution": 128,
    "in_channels": 3,
    "out_ch": 3,
    "ch": 64,
    "ch_mult": [1, 1, 1, 1],
    "num_res_blocks": 0,
    "attn_resolutions": [],
}
VAE_CONFIG = {"embed_dim": 4, "ddconfig": VAE_LAYERS}
UNET_CONFIG = {
    "image_size": 32,
    "in_channels": 9,
    "out_channels": 4,
    "model_channels": 64,
    "channel_mult": [1, 2, 2],
    "num_res_blocks": [1, 1, 0],
    "transformer_depth": [0, 1],
    "transformer_depth_middle": 2,
    "transformer_depth_output": [0, 0, 1, 1, 1],
    "use_spatial_transformer": True,
    "use_linear_in_transformer": True,
    "context_dim": CONTEXT_DIM,
    "num_head_channels": 32,
    "legacy": False,
}


class Miniature(comfy.supported_models.SD20):
    unet_extra_config: dict[str, int] = {}

    def model_type(self, state_dict: dict[str, torch.Tensor], prefix: str = "") -> ModelType:
        return ModelType.V_PREDICTION


def build_autoencoder() -> comfy.ldm.models.autoencoder.AutoencoderKL:
    return comfy.ldm.models.autoencoder.AutoencoderKL(**{**VAE_CONFIG, "ddconfig": dict(VAE_LAYERS)})


def build_control_network() -> comfy.cldm.cldm.ControlNet:
    config = {**UNET_CONFIG, "in_channels": 4, "hint_channels": 3, "transformer_depth": [0, 1]}
    del config["out_channels"]
    return comfy.cldm.cldm.ControlNet(**config)
