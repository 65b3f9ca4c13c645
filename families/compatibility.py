"""Validation that a model, CLIP, VAE and ControlNet belong to the same family."""

import re
from collections.abc import Iterable

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from .conditioning import Conditioning, Extras, encode_text, iter_controlnets
from .family import CHROMA, LTX_VIDEO, UNKNOWN, WAN, describe_context_dim, detect_family, get_context_dim

# Names, in ComfyUI's transformers, of the prompt's input projection and of layers that may take a slice of the prompt.
PROMPT_LAYER_PATTERN = re.compile(
    r"(txt_in|text_embedder|text_embedding|text_proj|context_embedder|cap_embedder|llm_cond_proj|condition_proj)\b"
)
PROMPT_SLICE_LAYER_PATTERN = re.compile(r"txt|text|cap|cross_att|attn2")


def check_prompts(model: ModelPatcher, prompts: Iterable[tuple[torch.Tensor | None, Extras]]) -> None:
    """Raise ValueError if the context dimension of one of `prompts`, or of its ControlNet, differs from `model`'s."""
    network = model.get_model_object("diffusion_model")
    if (family := detect_family(network)) is UNKNOWN:
        for context_dim in {prompt.shape[-1] for prompt, _ in prompts if prompt is not None}:
            check_unknown_model_context_dim(network, context_dim)
        return
    if (expected_dim := get_context_dim(network)) is None:
        return
    is_named = family.has_general_preset or family in (CHROMA, WAN, LTX_VIDEO)  # others share their dimensions
    model_name = family.name if is_named else describe_context_dim(expected_dim)
    for prompt, extras in prompts:
        controlnet_dims = [
            ("ControlNet", get_context_dim(getattr(controlnet, "control_model", None)))
            for controlnet in iter_controlnets(extras)
        ]
        for component, actual_dim in [
            ("prompt's CLIP", None if prompt is None else prompt.shape[-1]),
            *controlnet_dims,
        ]:
            if actual_dim not in (None, expected_dim):
                raise ValueError(
                    f"The {component} is for {describe_context_dim(actual_dim)}, but the model is {model_name}. "
                    "Load both from the same family."
                )


def check_unknown_model_context_dim(network: torch.nn.Module, context_dim: int) -> None:
    """Reject `context_dim` only if no layer of `network` accepts it; a false rejection makes the model unusable.

    If no layer matches `PROMPT_LAYER_PATTERN`, the network may split the prompt by text-encoder layer, so a multiple
    of a layer's input dimension is also accepted.
    """
    input_dims = {name: dim for name, layer in network.named_modules() if (dim := getattr(layer, "in_features", None))}
    # A dimension of 1 is a placeholder for networks that embed the token ids themselves.
    if context_dim == 1 or context_dim in input_dims.values():
        return
    expected_dim = next((dim for name, dim in input_dims.items() if PROMPT_LAYER_PATTERN.match(name)), None)
    slice_dims = [dim for name, dim in input_dims.items() if PROMPT_SLICE_LAYER_PATTERN.search(name)]
    if expected_dim is None and (not slice_dims or any(context_dim % dim == 0 for dim in slice_dims)):
        return
    raise ValueError(
        f"The prompt's CLIP outputs {context_dim}-wide text embeddings, but the model ({type(network).__name__}) takes "
        f"{expected_dim or 'a different dimension'}. Load the text encoder that belongs to the model."
    )


def check_vae(model: ModelPatcher, vae: VAE) -> None:
    expected_channels = model.get_model_object("latent_format").latent_channels
    if vae.latent_channels != expected_channels:
        raise ValueError(
            f"The VAE makes latents of {vae.latent_channels} channels, but the model takes {expected_channels}. "
            "Load the VAE that belongs to the model."
        )


def check_checkpoint(model: ModelPatcher, clip: CLIP, vae: VAE) -> Conditioning:
    """Validate `vae` and `clip` against `model`, and return the empty prompt that was encoded for the check."""
    check_vae(model, vae)
    check_prompts(model, empty_prompt := encode_text(clip, ""))
    return empty_prompt
