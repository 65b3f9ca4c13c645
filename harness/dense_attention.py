"""Reference implementation of block causal attention: all views in one sequence, with a dense attention mask."""

from typing import Any

import torch


def build_block_attention_mask(
    view_count: int, token_count: int, causal: bool, text_token_count: int = 0
) -> torch.Tensor:
    """Return an additive mask [N, N] for N = `view_count` * `token_count`.

    The first `text_token_count` tokens of each view are visible only to that view.
    """
    view_indices = torch.arange(view_count).repeat_interleave(token_count)
    is_text = (torch.arange(token_count) < text_token_count).repeat(view_count)
    allowed = (view_indices[:, None] == view_indices) | (
        ~is_text & (view_indices[:, None] >= view_indices if causal else True)
    )
    return torch.zeros(allowed.shape).masked_fill(~allowed, -torch.inf)


def compute_dense_attention(
    backend: Any,
    tensors: list[torch.Tensor],
    head_count: int,
    view_count: int,
    attention_mask: torch.Tensor,
    **kwargs: Any,
) -> Any:
    """Call `backend` on `tensors` (query, key, value) with all views of a scene concatenated along the token axis."""
    concatenated = (torch.cat([tokens[view::view_count] for view in range(view_count)], -2) for tokens in tensors)
    output = backend(*concatenated, head_count, **{**kwargs, "mask": attention_mask})
    return output.reshape(len(tensors[0]), -1, output.shape[-1])
