"""Differentiable copies of ComfyUI's modules.

The originals are shared with other nodes, and hold inference-mode tensors, which autograd rejects.
"""

import copy
from functools import partial

import comfy.lora
import comfy.ops
import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock
from comfy.model_patcher import ModelPatcher, get_key_weight
from comfy.sd import VAE
from torch.utils.checkpoint import checkpoint

from ..imaging.core.progress import check_cancellation

Linear = comfy.ops.manual_cast.Linear


def get_patched_weight(patcher: ModelPatcher, key: str) -> torch.Tensor:
    """Return a float32 CPU copy of the weight `key`, dequantized and with the LoRAs of `patcher` merged."""
    weight, _, dequantize = get_key_weight(patcher.model, key)
    if key in patcher.backup:  # the model is loaded, so a LoRA is already merged and rounded into this weight
        weight = patcher.backup[key].weight
    if not weight.is_floating_point():
        raise ValueError(
            f"`{key}` has dtype {weight.dtype}, and training cannot read packed weights such as GGUF's. "
            "Load the model's safetensors file."
        )
    weight = weight.detach().to("cpu", torch.float32, copy=True)
    if dequantize is not None:
        weight = dequantize(weight, inplace=True)
    return comfy.lora.calculate_weight(patcher.patches.get(key, []), weight, key)


def copy_submodule(patcher: ModelPatcher, name: str, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """Return a frozen copy of the submodule `name`, with weights stored in `dtype` and cast to each input's dtype.

    Call this outside inference mode to backpropagate through the copy.
    """
    check_cancellation()
    original: torch.nn.Module = patcher.model.get_submodule(name)
    module, prefix = copy_without_weights(original), name and f"{name}."
    dtype = dtype if dtype.itemsize > 1 else torch.float16  # fp8 rounding would discard a LoRA's update
    for key, _ in original.named_parameters(recurse=False):
        if key in ("weight", "bias") or not isinstance(module, Linear):  # a Linear's others are quantization scales
            weight = get_patched_weight(patcher, prefix + key).to(device, dtype)
            setattr(module, key, torch.nn.Parameter(weight, requires_grad=False))
    for key, buffer in original.named_buffers(recurse=False):
        module.register_buffer(key, buffer.to(device, copy=True))
    for key, child in original._modules.items():
        setattr(module, key, None if child is None else copy_submodule(patcher, prefix + key, device, dtype))
    return module


def copy_without_weights(original: torch.nn.Module) -> torch.nn.Module:
    """Return a shallow copy of `original` without weights, children, hooks or ComfyUI's loading state."""
    if hasattr(original, "in_features") and hasattr(original, "weight"):  # a linear layer, possibly quantized
        return Linear(original.in_features, original.out_features, original.bias is not None, device="meta")
    module = copy.copy(original)
    torch.nn.Module.__init__(module)
    vars(module).pop("_v", None)  # the original's dynamic VRAM allocation
    module._parameters, module._buffers = dict.fromkeys(original._parameters), dict.fromkeys(original._buffers)
    module.training = original.training
    if hasattr(module, "comfy_cast_weights"):
        vars(module).update(comfy_cast_weights=True, weight_function=[], bias_function=[])
    return module


def copy_vae(vae: VAE) -> VAE:
    """Return a copy for repeated calls. Under dynamic VRAM, ComfyUI restages `vae` and logs a line at every call."""
    vae_copy, offload_device = copy.copy(vae), vae.patcher.offload_device
    vae_copy.first_stage_model = copy_submodule(vae.patcher, "", offload_device, vae.vae_dtype)
    # Wrap it in a container, because the copy retains ComfyUI's count of the original's loaded bytes.
    container = torch.nn.Sequential(vae_copy.first_stage_model)
    vae_copy.patcher = ModelPatcher(container, vae.patcher.load_device, offload_device)
    return vae_copy


def enable_gradient_checkpointing(unet: torch.nn.Module) -> None:
    """Store only each block's input for the backward pass, at the cost of a second forward pass."""
    for block in unet.modules():
        if isinstance(block, ResBlock | SpatialTransformer):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def clone_layer_norm_inputs(text_encoder: torch.nn.Module) -> None:
    """Preserve the inputs that LayerNorm saves for backward, which ComfyUI's CLIP overwrites with in-place adds."""
    for layer in text_encoder.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
