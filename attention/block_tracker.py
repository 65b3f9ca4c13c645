"""Finding the image's self-attention among the attention calls of a transformer's forward pass.

A network also attends in text refiners, across to the prompt, and within a causal prefix. ComfyUI's override does not
say which call is which, and some networks have no block patches, so PyTorch hooks follow the blocks for one pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..families.family import detect_family
from ..families.token_layout import TokenLayout, list_blocks


@dataclass(frozen=True, eq=False)
class RunningBlock:
    index: int  # joint blocks count from 0, and the image blocks before them are negative
    layout: TokenLayout
    rotary_table: torch.Tensor  # [B, tokens, 1, ...] or [B, 1, tokens, ...]; empty if the block takes none
    is_control: bool  # the block belongs to a ControlNet

    def locate_image(self, length: int) -> slice:
        """Return the image's range in this block's queries, keys or rotary table of `length` tokens."""
        return self.layout.locate_image(length) if self.index >= 0 else slice(0, self.layout.image_token_count)


class BlockTracker:
    """Follows one forward pass. `edit_rotary_table` returns the table that a block receives instead of its own."""

    def __init__(self, layout: TokenLayout, edit_rotary_table: Callable[[RunningBlock], torch.Tensor] | None = None):
        self.layout, self.edit_rotary_table = layout, edit_rotary_table
        self.pending_block: RunningBlock | None = None
        self.is_tracking, self.block_count = False, 0

    @contextmanager
    def track_blocks(self, network: torch.nn.Module, control_blocks: Sequence[torch.nn.Module] = ()) -> Iterator[None]:
        """Hook the blocks of `network` until the context exits. `control_blocks` are numbered after them."""
        tokens = detect_family(network).tokens
        image_blocks = list_blocks(network, tokens.image_blocks)
        blocks = [*image_blocks, *list_blocks(network, tokens.joint_blocks)]
        self.is_tracking, self.block_count = True, len(blocks)
        with ExitStack() as hooks:
            hooks.callback(setattr, self, "is_tracking", False)
            for index, block in enumerate([*blocks, *control_blocks], -len(image_blocks)):
                enter_block = partial(self.enter_block, index, index + len(image_blocks) >= len(blocks))
                hooks.enter_context(block.register_forward_pre_hook(enter_block, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(self.leave_block))
            yield

    def enter_block(
        self, index: int, is_control: bool, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        table = next(filter(is_rotary_table, (*args, *kwargs.values())), torch.empty(0))
        self.pending_block = RunningBlock(index, self.layout, table, is_control)
        if self.edit_rotary_table is None:
            return args, kwargs
        edited_table = self.edit_rotary_table(self.pending_block)
        return (
            tuple(edited_table if value is table else value for value in args),
            {name: edited_table if value is table else value for name, value in kwargs.items()},
        )

    def leave_block(self, *_: object) -> None:
        self.pending_block = None

    def match_image_attention(self, key_count: int) -> RunningBlock | None:
        """Return the running block if this is its first attention call whose `key_count` includes the image."""
        block = self.pending_block
        if block is None or (block.index >= 0 and key_count < self.layout.min_joint_length):
            return None
        self.pending_block = None
        return block


def is_rotary_table(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 6 and value.shape[-2:] == (2, 2)


def view_rotary_rows(table: torch.Tensor) -> torch.Tensor:
    """Return a view of `table` as [B, tokens, frequencies, 2, 2]."""
    return table[:, 0] if table.shape[1] == 1 else table[:, :, 0]
