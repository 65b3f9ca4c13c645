"""Exact operation counts of a full-size transformer's run, from a narrow network with the same blocks and tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..samplers.fast.memory import get_key_width


class OperationCounter(torch.overrides.TorchFunctionMode):
    """Counts the multiplications and additions in `network`'s linear layers and attention, at `wide_network`'s widths.

    `wide_network` may be on the meta device. Attention is not computed, since only its shape matters.
    """

    def __init__(self, network: torch.nn.Module, wide_network: torch.nn.Module):
        super().__init__()
        wide_layers = dict(wide_network.named_modules())
        self.weight_counts = {
            layer.weight.data_ptr(): wide_layers[name].in_features * wide_layers[name].out_features
            for name, layer in network.named_modules()
            if isinstance(layer, torch.nn.Linear)
        }
        self.key_width, self.operation_count = get_key_width(wide_network), 0

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function is functional.scaled_dot_product_attention:
            query, key = args[:2]
            self.operation_count += 4 * len(query) * query.shape[-2] * key.shape[-2] * self.key_width
            return torch.zeros_like(query)
        if function is functional.linear:
            tokens, weight = args[:2]
            self.operation_count += (
                2 * tokens.shape[:-1].numel() * self.weight_counts.get(weight.data_ptr(), weight.numel())
            )
        return function(*args, **(kwargs or {}))
