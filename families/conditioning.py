"""Types and helpers for ComfyUI's conditionings, model options and latents."""

from collections.abc import Iterator
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from comfy.controlnet import ControlBase
from comfy.sd import CLIP

# Any node pack may add keys to these two dictionaries, with values of any type.
type Extras = dict[str, Any]  # a conditioning entry's fields other than its text embedding
type Options = dict[str, Any]  # model options, or transformer options
type Conditioning = list[tuple[torch.Tensor, Extras]]

REFERENCE_LATENTS_KEY = "reference_latents"  # key in `Extras` of a list of latent batches
H3_REFERENCES_KEY = "minimax_refs"  # of MiniMax H3's references: dictionaries with a `latent` and its size
PREFIX_CACHE_KEY = "prefix_cache"  # in `model_conds`: the storage of Qwen Image 2.1's prefix cache under dynamic VRAM
DISABLED_PREFIX_CACHE = {"qwen_image21_cache": {"device": "off"}}  # transformer options
PROMPT_SOURCE_KEY = "easel_prompt_source"  # of a `PromptSource`


class PromptSource(NamedTuple):
    """A prompt's text and its encoder's output, from which a sampler can encode it again with images."""

    text: str
    embedding: torch.Tensor
    keys: tuple[str, ...]  # of the extras that the encoder set


class Latent(TypedDict):
    samples: torch.Tensor
    noise_mask: NotRequired[torch.Tensor]


def encode_text(clip: CLIP, text: str) -> Conditioning:
    return clip.encode_from_tokens_scheduled(clip.tokenize(text))


def encode_text_with_source(clip: CLIP, text: str) -> Conditioning:
    return [
        (embedding, extras | {PROMPT_SOURCE_KEY: PromptSource(text, embedding, tuple(extras))})
        for embedding, extras in encode_text(clip, text)
    ]


def iter_controlnets(extras: Extras) -> Iterator[ControlBase]:
    control = extras.get("control")
    while control is not None:
        yield control
        control = control.previous_controlnet
