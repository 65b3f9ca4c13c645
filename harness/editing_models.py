"""The editing families that require a recent ComfyUI, as narrow real networks with random weights."""

from typing import Any

import torch

from .calls import Checkpoint
from .narrow_models import NARROW_ATTENTION, NarrowModel
from .random_models import NARROW_CONTEXT_DIM

H3_SIGMAS = [1.0, 0.95, 0.85, 0.7, 0.5, 0.25, 0.0]
FLUX3 = {"image_model": "flux3", "hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 2}
EDITING_MODELS = {
    "qwen21": NarrowModel(
        "QwenImage21",
        NARROW_ATTENTION
        | {
            "image_model": "qwen_image21",
            "num_layers": 2,
            "context_in_dim": NARROW_CONTEXT_DIM,
            "axes_dims_rope": (8, 12, 12),
        },
        has_alpha=True,
    ),
    "h3": NarrowModel(
        "MiniMaxH3Image",
        NARROW_ATTENTION
        | {"image_model": "minimax_h3_image", "pdd_sigmas": H3_SIGMAS, "pdd_steps": 6, "hidden_size": 64}
        | {"num_layers": 2, "token_refiner_num_layers": 1, "ffn_hidden_size": 64, "text_dim": NARROW_CONTEXT_DIM}
        | {"time_embed_hidden_size": 32, "time_embed_dim": 32, "rope_inv_freq_len": 4},
    ),
    "ideogram": NarrowModel(
        "Ideogram46",
        NARROW_ATTENTION
        | {"image_model": "ideogram4", "ref_in_channels": 512, "num_layers": 2, "intermediate_size": 64}
        | {"adaln_dim": 32, "llm_features_dim": NARROW_CONTEXT_DIM, "mrope_section": [6, 5, 5]},
    ),
    "moss": NarrowModel(
        "MOSSImage",
        {"image_model": "moss_image", "dim": 64, "ffn_dim": 64, "num_heads": 2, "num_layers": 2, "text_dim": 32},
    ),
    "flux3": NarrowModel("Flux3", FLUX3, 20480),
    "flux3 distilled": NarrowModel("Flux3", FLUX3 | {"flow_map": True}, 20480),
    "fibo2": NarrowModel(
        "Fibo2",
        {"image_model": "fibo2", "dim": 256, "n_heads": 2, "n_layers": 2, "n_refiner_layers": 1, "ffn_dim": 64}
        | {"injection_layers": [1], "cap_feat_dim": 16, "perceiver_layers": 1},
    ),
}


def is_supported_by_host(name: str) -> bool:
    return EDITING_MODELS[name].is_supported_by_host


def get_skip_reason(name: str) -> str | None:
    """Return why this ComfyUI cannot run `name`, a key of `EDITING_MODELS`, or None if it can."""
    return None if is_supported_by_host(name) else f"this ComfyUI has no {name}"


def build_editing_checkpoint(name: str, **config_overrides: Any) -> Checkpoint:
    """Return a checkpoint for `name`, a key of `EDITING_MODELS`. `config_overrides` are network arguments."""
    checkpoint = EDITING_MODELS[name].build_checkpoint(**config_overrides)
    if name == "h3":  # a buffer, normally loaded from the checkpoint
        frequencies = checkpoint.model.model.diffusion_model.rope.inv_freq
        frequencies.copy_(torch.logspace(0, -2, len(frequencies)))
    return checkpoint
