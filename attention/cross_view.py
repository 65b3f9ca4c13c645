"""Cross-view attention within a batch, computed one view at a time so that no attention mask is allocated.

Consecutive batch items are the views of one scene. For CFG, ComfyUI concatenates whole batches, so they stay adjacent.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from einops import rearrange

from ..imaging.core.geometry import Size
from .intercept import ATTENTION_OWNER_KEY, AttentionCall

AttentionObserver = Callable[[AttentionCall, torch.Tensor, torch.Tensor, Sequence[tuple[slice, Size]]], None]
"""Takes the call, the target's queries [..., H, W, C], their keys, and each reference's key range and grid size."""


# The keywords `views` and `causal` are part of the training fingerprint of a patched MODEL.
def attend_across_views(call: AttentionCall, views: int, causal: bool) -> torch.Tensor:
    """Attend from view i to its text and to the image tokens of views 0..i if `causal`, else of all `views`."""
    check_view_count(call, views)
    image_kv = [join_views(tokens[..., call.image_slice, :], views) for tokens in (call.key, call.value)]
    outputs = []
    for view_index in range(views):
        visible_count = (view_index + 1 if causal else views) * (call.image_slice.stop - call.image_slice.start)
        key, value = (
            concatenate_tokens(
                *get_non_image_tokens(call, tokens[view_index::views]), image_tokens[..., :visible_count, :]
            )
            for tokens, image_tokens in zip((call.key, call.value), image_kv, strict=True)
        )
        outputs.append(call.attend(call.query[view_index::views], key, value))
    return torch.stack(outputs, 1).flatten(0, 1)


def attend_to_all_references(
    call: AttentionCall, views: int, observer: AttentionObserver | None = None
) -> torch.Tensor:
    """Attend from each [reference | target] canvas to its target half and to the reference halves of all `views`."""
    check_view_count(call, views)
    panel_width = call.grid.width // 2
    grids = [call.reshape_to_grid(tokens) for tokens in (call.key, call.value)]
    reference_kv = [join_views(grid[..., :panel_width, :].flatten(-3, -2), views) for grid in grids]
    outputs = []
    for view_index in range(views):
        key, value = (
            concatenate_tokens(
                *get_non_image_tokens(call, tokens[view_index::views]),
                grid[view_index::views, ..., panel_width:, :].flatten(-3, -2),
                reference_tokens,
            )
            for tokens, grid, reference_tokens in zip((call.key, call.value), grids, reference_kv, strict=True)
        )
        if observer is not None:
            panel = Size(call.grid.height, panel_width)
            boundaries = range(key.shape[-2] - views * math.prod(panel), key.shape[-2] + 1, math.prod(panel))
            references = [(slice(*bounds), panel) for bounds in pairwise(boundaries)]
            observer(call, call.get_query_grid()[view_index::views, ..., panel_width:, :], key, references)
        outputs.append(call.attend(call.query[view_index::views], key, value))
    return torch.stack(outputs, 1).flatten(0, 1)


def attend_to_reference_latents(call: AttentionCall, views: int, observer: AttentionObserver) -> torch.Tensor:
    """Notify `observer` of the last `views` references, and run unmodified attention."""
    observer(call, call.get_query_grid(), call.key, call.references[-views:])
    return call.attend(call.query, call.key, call.value)


def check_view_count(call: AttentionCall, view_count: int) -> None:
    batch_size = len(call.query) // len(call.options.get("cond_or_uncond", [0]))
    if batch_size % view_count:
        raise ValueError(
            f"{call.options[ATTENTION_OWNER_KEY]} is set to {view_count} views, but the latent batch size is "
            f"{batch_size}. Use a batch size that is a multiple of {view_count}."
        )


def join_views(tokens: torch.Tensor, view_count: int) -> torch.Tensor:
    return rearrange(tokens, "(scene view) ... token c -> scene ... (view token) c", view=view_count)


def get_non_image_tokens(call: AttentionCall, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tokens[..., : call.image_slice.start, :], tokens[..., call.image_slice.stop :, :]


def concatenate_tokens(*sequences: torch.Tensor) -> torch.Tensor:
    """Concatenate on axis -2. A single non-empty sequence is not copied, so saved activations stay O(view count)."""
    non_empty = [sequence for sequence in sequences if sequence.shape[-2]]
    return non_empty[0] if len(non_empty) == 1 else torch.cat(non_empty, -2)
