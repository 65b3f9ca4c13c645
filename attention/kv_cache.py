"""Transformer forward passes over a token subset, with a KV cache from an earlier full pass for the other tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import comfy.model_prefetch
import torch
from torch.nn.functional import pad

from ..families.conditioning import Options
from ..families.token_layout import TokenLayout
from .block_tracker import BlockTracker, RunningBlock, view_rotary_rows
from .override import ATTENTION_OVERRIDE_KEY, AttentionKernel, AttentionOverride

# Under dynamic VRAM, ComfyUI records a pass's allocations and reuses them, so longer-lived tensors are made outside it.
pause_allocation_recording = getattr(comfy.model_prefetch, "pause_malloc_graph", nullcontext)


class CachedLayer(NamedTuple):
    """One block's attention inputs in a full pass. Tokens are on axis -2 of `key`, `value` and `mask`."""

    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    image_start: int  # index of the image's first key
    rotary_rows: torch.Tensor  # [1, tokens, frequencies, 2, 2], from the image's first token onward


type KVCache = dict[int, CachedLayer]  # one conditioning's layers, by block index


class MissingLayerError(Exception):
    """A patch skipped a block in the full pass, but not in a later one."""


class CachedForwardPass:
    """One forward pass with one `KVCache` per conditioning. If `token_indices` is None, it fills the caches.

    Otherwise the network receives only the tokens at `token_indices`, which count from the image's first token, packed
    in a row. They get their original rotary positions, and attend to the caches. `layout` describes the pass's inputs.
    """

    def __init__(
        self,
        options: Options,
        layout: TokenLayout,
        kv_caches: list[KVCache],
        token_indices: torch.Tensor | None = None,
        cache_device: torch.device | None = None,
    ):
        self.kv_caches, self.token_indices, self.cache_device = kv_caches, token_indices, cache_device
        self.tracker = BlockTracker(layout, None if token_indices is None else self.restore_positions)
        self.override = AttentionOverride(options, self.compute_attention)
        self.options = options | {ATTENTION_OVERRIDE_KEY: self.override}
        self.attended_block_count = 0

    @contextmanager
    def attach_to_network(self, network: torch.nn.Module, control_blocks: Sequence[torch.nn.Module]) -> Iterator[None]:
        with self.tracker.track_blocks(network, control_blocks), self.override.track_preferred_kernels(network):
            yield

    @property
    def skipped_block_count(self) -> int:
        return self.tracker.block_count - self.attended_block_count

    def get_layer(self, cache: KVCache, block: RunningBlock) -> CachedLayer:
        if block.index not in cache:
            raise MissingLayerError(f"Block {block.index} did not run in the full pass.")
        return cache[block.index]

    def locate_packed_tokens(self, block: RunningBlock, length: int) -> tuple[slice, torch.Tensor]:
        """Return the range of the packed tokens in a sequence of `length`, and their `token_indices`."""
        assert self.token_indices is not None
        start = block.locate_image(length).start
        indices = self.token_indices[: length - start]  # an image block may lack the references
        return slice(start, start + len(indices)), indices

    def restore_positions(self, block: RunningBlock) -> torch.Tensor:
        rows = view_rotary_rows(table := block.rotary_table.clone())
        packed_range, indices = self.locate_packed_tokens(block, rows.shape[1])
        rows[:, packed_range] = self.get_layer(self.kv_caches[0], block).rotary_rows.to(rows.device)[:, indices]
        return table

    def compute_attention(
        self,
        kernel: AttentionKernel,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        heads: int,
        mask: torch.Tensor | None = None,
        **kwargs: object,
    ) -> torch.Tensor:
        block = self.tracker.match_image_attention(key.shape[-2])
        block = block if block is not None and block.rotary_table.numel() else None
        self.attended_block_count += block is not None and not block.is_control
        if block is not None and self.token_indices is None:
            self.store_layer(block, key, value, mask)
        if block is None or self.token_indices is None:
            return kernel(query, key, value, heads, mask=mask, **kwargs)

        query_range, indices = self.locate_packed_tokens(block, query.shape[-2])
        key_range, _ = self.locate_packed_tokens(block, key.shape[-2])
        packed = query[..., query_range, :], key[..., key_range, :], value[..., key_range, :]
        outputs, chunks = [], (tokens.chunk(len(self.kv_caches)) for tokens in packed)
        for cache, packed_query, *packed_kv in zip(self.kv_caches, *chunks, strict=True):
            layer = self.get_layer(cache, block)
            rows = layer.image_start + indices
            full_kv = (
                cached.index_copy_(-2, rows.to(cached.device), updated.to(cached.device)).to(updated.device)
                for cached, updated in zip((layer.key, layer.value), packed_kv, strict=True)
            )
            row_mask = layer.mask if layer.mask is None or layer.mask.shape[-2] == 1 else layer.mask[..., rows, :]
            outputs.append(kernel(packed_query, *full_kv, heads, mask=row_mask, **kwargs))
        # The remaining text tokens are placeholders, whose output nothing reads.
        return pad(torch.cat(outputs), (0, 0, query_range.start, query.shape[-2] - query_range.stop))

    def store_layer(
        self, block: RunningBlock, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
    ) -> None:
        rotary_rows = view_rotary_rows(block.rotary_table)[:1]
        image_start, chunk_count = block.locate_image(key.shape[-2]).start, len(self.kv_caches)
        # A ControlNet's blocks already run in a pause, and pauses do not nest.
        with nullcontext() if block.is_control else pause_allocation_recording():
            rotary_rows = self.copy_to_cache_device(rotary_rows[:, block.locate_image(rotary_rows.shape[1]).start :])
            for index, cache in enumerate(self.kv_caches):
                key_chunk, value_chunk = (self.copy_to_cache_device(t.chunk(chunk_count)[index]) for t in (key, value))
                mask_chunk = mask if mask is None or len(mask) != len(key) else mask.chunk(chunk_count)[index]
                cache[block.index] = CachedLayer(key_chunk, value_chunk, mask_chunk, image_start, rotary_rows)

    def copy_to_cache_device(self, tokens: torch.Tensor) -> torch.Tensor:
        """Copy even on the same device, since a block's values are a view of a tensor nine times their size."""
        return tokens.to(self.cache_device or tokens.device, copy=True, memory_format=torch.contiguous_format)
