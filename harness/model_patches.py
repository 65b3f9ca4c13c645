"""Random LoRAs, int8 quantization, a Fun ControlNet and an RGBA VAE, each loaded by ComfyUI's own code."""

import json
from typing import Any

import comfy.ops
import comfy.quant_ops
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from .miniature.loading import build_model
from .random_models import randomize_weights

CONVROT_GROUP_SIZE = 16  # the released checkpoints' 256 exceeds the narrow layers' width
LORA_RANK = 4


def get_block_layers(model: ModelPatcher) -> dict[str, Any]:
    """Return the linear layers of `model`'s blocks that a quantized checkpoint stores in int8, by name."""
    return {
        name: layer
        for name, layer in model.model.diffusion_model.named_modules()
        if name.startswith(("transformer_blocks.", "blocks.", "layers.", "single_blocks."))
        and getattr(layer, "in_features", 1) % CONVROT_GROUP_SIZE == 0
    }


def quantize_to_int8(model: ModelPatcher) -> ModelPatcher:
    """Return a copy of `model` whose blocks are loaded from the `int8_convrot` format of the official checkpoints."""
    weights = model.model.diffusion_model.state_dict()
    layer_config = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": CONVROT_GROUP_SIZE}
    for name in get_block_layers(model):
        weights[f"{name}.weight"], parameters = comfy.quant_ops.TensorWiseINT8Layout.quantize(
            weights[f"{name}.weight"],
            is_weight=True,
            per_channel=True,
            convrot=True,
            convrot_groupsize=CONVROT_GROUP_SIZE,
        )
        weights[f"{name}.weight_scale"] = parameters.scale
        weights[f"{name}.comfy_quant"] = torch.tensor(list(json.dumps(layer_config).encode()), dtype=torch.uint8)
    config = type(model.model.model_config)(unet_config := dict(model.model.model_config.unet_config))
    config.unet_config.update(unet_config)
    config.quant_config = {"mixed_ops": True}
    quantized = build_model(config)
    quantized.model.diffusion_model.load_state_dict(weights)
    return quantized


def apply_random_lora(model: ModelPatcher, strength: float = 1.0) -> ModelPatcher:
    generator, lora = torch.Generator().manual_seed(0), {}
    for name, layer in get_block_layers(model).items():
        up, down = (
            torch.randn(size, LORA_RANK, generator=generator) for size in (layer.out_features, layer.in_features)
        )
        lora[f"diffusion_model.{name}.lora_up.weight"] = up / LORA_RANK
        lora[f"diffusion_model.{name}.lora_down.weight"] = down.T / layer.in_features**0.5
    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def build_fun_controlnet(model: ModelPatcher) -> ModelPatcher:
    """Return a MODEL_PATCH with a one-block Fun ControlNet of the width of `model`, a narrow Qwen Image 2.1."""
    from comfy.ldm.qwen_image21.model import QwenImage21FunControl

    config = model.model.model_config.unet_config
    network = QwenImage21FunControl(
        num_blocks=1,
        inner_dim=model.model.diffusion_model.inner_dim,
        attention_head_dim=config["attention_head_dim"],
        operations=comfy.ops.manual_cast,
    )
    randomize_weights(network)
    return ModelPatcher(network, model.load_device, model.offload_device)


def build_rgba_vae() -> comfy.sd.VAE:
    """Return Qwen Image 2.1's VAE, narrow and with random weights."""
    from comfy.ldm.wan.vae2_2 import WanVAE

    layout = {"dim_mult": [1, 2, 4, 8, 8], "temperal_downsample": [False, True, True, True], "attn_scales": []}
    network = WanVAE(dim=8, dec_dim=8, z_dim=64, image_channels=4, patch_size=1, temporal_kernel=1, **layout)
    randomize_weights(network)
    return comfy.sd.VAE(network.state_dict())
