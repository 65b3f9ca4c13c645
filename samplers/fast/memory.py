"""Size estimation, device placement and memory reservation for the KV cache."""

import math
import re
from collections.abc import Sequence

import torch
from comfy.model_management import get_free_memory, get_total_memory
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor

from ...families.conditioning import H3_REFERENCES_KEY, REFERENCE_LATENTS_KEY, Extras
from ...families.family import FLUX2, detect_family
from ...families.token_layout import compute_token_grid, get_patch_size, list_blocks
from .model_patches import find_control_patches

CPU = torch.device("cpu")
PADDED_PROMPT_LENGTH = 512  # tokens; Flux.2 pads shorter prompts, and Fibo 2 has up to this many summary tokens
OUTPUT_PROJECTION_PATTERN = re.compile(r"(^|\.)(img_attn\.proj|to_out\.0|out_proj|attn_out|attention\.out|o)$")


def get_reference_latents(extras: Extras) -> list[torch.Tensor]:
    h3_latents = [reference["latent"] for reference in extras.get(H3_REFERENCES_KEY) or ()]
    return extras.get(REFERENCE_LATENTS_KEY) or h3_latents


def estimate_token_count(network: torch.nn.Module, latent: torch.Tensor, extras: Extras) -> int:
    """Return the sequence length for one conditioning's `extras`, before ComfyUI has prepared it for `network`."""
    family, patch_size = detect_family(network), get_patch_size(network)
    grids = [compute_token_grid(latent.shape, patch_size)] + [
        compute_token_grid(reference.shape, family.tokens.reference_patch_size or patch_size)
        for reference in get_reference_latents(extras)
    ]
    is_padded = family is FLUX2 or family.tokens.has_cross_attention
    padding = 2 * getattr(network, "pad_tokens_multiple", 0)  # Z-Image pads the text and the image
    text_length = 0 if extras.get("cross_attn") is None else extras["cross_attn"].shape[1]
    return max(text_length, PADDED_PROMPT_LENGTH * is_padded) + padding + sum(map(math.prod, grids))


def get_key_width(network: torch.nn.Module) -> int:
    """Return the total width of the attention heads, which may differ from the hidden size."""
    block = list_blocks(network, detect_family(network).tokens.joint_blocks)[0]
    return next(layer.in_features for name, layer in block.named_modules() if OUTPUT_PROJECTION_PATTERN.search(name))


def estimate_cache_bytes(model: ModelPatcher, batch_size: int, token_counts: Sequence[int]) -> int:
    """Return the total KV cache size, given one of `token_counts` per conditioning."""
    network = model.get_model_object("diffusion_model")
    tokens = detect_family(network).tokens
    blocks = list_blocks(network, tokens.joint_blocks + tokens.image_blocks)
    for control in find_control_patches(model.model_options["transformer_options"]):
        blocks += control.model_patch.model.control_blocks
    dtype = model.model.manual_cast_dtype or model.model_dtype()
    return 2 * len(blocks) * batch_size * sum(token_counts) * get_key_width(network) * dtype.itemsize


def select_cache_device(size_bytes: int, device: torch.device) -> torch.device | None:
    """Return `device` if `size_bytes` fits in a third of it, else the CPU if it fits in half of free RAM, else None."""
    if size_bytes <= get_total_memory(device) / 3:
        return device
    return CPU if size_bytes <= get_free_memory(CPU) / 2 else None


def reserve_memory(
    size_bytes: int,
    executor: WrapperExecutor,
    model: ModelPatcher,
    shape: Sequence[int],
    *args: object,
    **kwargs: object,
) -> object:
    """Wrap PREPARE_SAMPLING to reserve `size_bytes` by widening the `shape` from which ComfyUI estimates memory."""
    *leading_dims, width = shape
    bytes_per_column = model.model.memory_required([*leading_dims, 1])
    return executor(model, (*leading_dims, width + math.ceil(size_bytes / bytes_per_column)), *args, **kwargs)
