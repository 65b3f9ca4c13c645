"""Prompt encoding with token ids, and word-level comparison of the source and edited prompts."""

import re
from difflib import SequenceMatcher
from functools import lru_cache

import torch
from comfy.sd import CLIP
from node_helpers import conditioning_set_values

from ...families.conditioning import Conditioning

TOKEN_IDS_KEY = "easel_token_ids"
TokenIds = tuple[int, ...]
COLOR_ONLY_KEY = "easel_only_colour"  # stores the result of `is_color_only_change` in the edited prompt's extras
COLOR_WORDS = {
    *("red", "orange", "yellow", "green", "cyan", "blue", "purple", "violet", "magenta", "pink", "brown", "beige"),
    *("black", "white", "grey", "gray", "teal", "turquoise", "navy", "maroon", "crimson", "scarlet", "indigo"),
}
IGNORED_WORDS = {"a", "an", "the", "and", "light", "dark", "pale", "bright", "deep", "coloured", "colored"}


def is_color_only_change(source_text: str, edited_text: str) -> bool | None:
    """Return whether the texts differ only in color words, or None (unknown) if no English color word changed."""
    source_words, edited_words = (re.findall(r"\w+", text.lower()) for text in (source_text, edited_text))
    source_colors, edited_colors = (
        [word for word in words if word in COLOR_WORDS] for words in (source_words, edited_words)
    )
    if source_colors == edited_colors:
        return None
    source_words, edited_words = (
        [word for word in words if word not in COLOR_WORDS | IGNORED_WORDS] for words in (source_words, edited_words)
    )
    return source_words == edited_words


def encode_prompts(clip: CLIP, source_text: str, edited_text: str) -> tuple[Conditioning, Conditioning]:
    """Return the (source, edited) conditionings with their token ids. The edited one also has the color-only flag."""
    extras = {COLOR_ONLY_KEY: is_color_only_change(source_text, edited_text)}
    source = encode_with_token_ids(clip, source_text)
    return source, conditioning_set_values(encode_with_token_ids(clip, edited_text), extras)


def get_color_only_flag(positive: Conditioning) -> bool | None:
    """Return the flag that Edit Prompts stored in `positive`, or None if any entry lacks it or the entries disagree."""
    flags: set[bool | None] = {extras.get(COLOR_ONLY_KEY) for _, extras in positive}
    return flags.pop() if len(flags) == 1 else None


def encode_with_token_ids(clip: CLIP, text: str) -> Conditioning:
    tokens = clip.tokenize(text)
    # SDXL's two encoders tokenize identically, so the first suffices. A textual embedding has no id, so it is hashed.
    token_ids = tuple(
        hash(tuple(token.tolist())) if isinstance(token, torch.Tensor) else token
        for chunk in next(iter(tokens.values()))
        for token, *_ in chunk
    )
    return clip.encode_from_tokens_scheduled(tokens, add_dict={TOKEN_IDS_KEY: token_ids})


@lru_cache(maxsize=8)
def compute_token_alignment(source_ids: TokenIds, edited_ids: TokenIds) -> torch.Tensor:
    """Return Prompt-to-Prompt's mapping [source, edited]: the fraction of attention transferred between tokens.

    An unchanged token has weight 1, replacement tokens share the replaced ones' equally, and an inserted token has 0.
    """
    alignment = torch.zeros(len(source_ids), len(edited_ids))
    opcodes = SequenceMatcher(None, source_ids, edited_ids, autojunk=False).get_opcodes()
    for tag, source_start, source_stop, edited_start, edited_stop in opcodes:
        if tag == "equal":
            alignment[source_start:source_stop, edited_start:edited_stop].fill_diagonal_(1)
        elif tag == "replace":
            alignment[source_start:source_stop, edited_start:edited_stop] = 1 / (edited_stop - edited_start)
    return alignment
