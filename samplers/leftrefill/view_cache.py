"""KV cache for block-causal attention, so that views are generated one at a time without recomputing earlier ones."""

import torch

from ...attention.cross_view import attend_across_views, join_views
from ...attention.intercept import AttentionCall

CacheKey = tuple[int, int]  # (prompt index, layer index); prompt 0 is positive and 1 is negative
CacheEntries = dict[CacheKey, tuple[torch.Tensor, torch.Tensor]]


class ViewKVCache:
    """`entries` has the earlier views' keys and values. If `should_extend`, `extended_entries` adds the current one."""

    def __init__(self, entries: CacheEntries | None = None, should_extend: bool = True):
        self.entries: CacheEntries = entries or {}
        self.extended_entries: CacheEntries = {}
        self.should_extend = should_extend

    def record_views(self, call: AttentionCall, view_count: int) -> torch.Tensor:
        """Run block-causal attention over a batch of `view_count` views, and store their keys and values."""
        store_first_pass(self.entries, call, join_views(call.key, view_count), join_views(call.value, view_count))
        return attend_across_views(call, view_count, causal=True)

    def attend_with_cache(self, call: AttentionCall) -> torch.Tensor:
        """Attend from the current view to the cached views and to itself."""
        key, value = call.key, call.value
        if self.entries:
            keys, values = zip(*(self.entries[cache_key] for cache_key in get_cache_keys(call)), strict=True)
            key, value = torch.cat([torch.cat(keys), key], -2), torch.cat([torch.cat(values), value], -2)
        if self.should_extend:
            store_first_pass(self.extended_entries, call, key, value)
        return call.attend(call.query, key, value)


def store_first_pass(entries: CacheEntries, call: AttentionCall, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Store `keys` and `values` in `entries`, one batch item per prompt, without overwriting.

    Later passes are later sampling steps, or the perturbed passes of a guidance patch.
    """
    for cache_key, key, value in zip(get_cache_keys(call), keys.split(1), values.split(1), strict=True):
        entries.setdefault(cache_key, (key, value))


def get_cache_keys(call: AttentionCall) -> list[CacheKey]:
    return [(prompt_index, call.layer_index) for prompt_index in call.options["cond_or_uncond"]]
