"""The patches of other nodes that masked-token sampling must take into account."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP, get_all_wrappers

from ...families.conditioning import Options
from .token_packing import ModelCall, pack_tokens


def has_block_patches(options: Options) -> bool:
    patches = options.get("patches", {}).values(), options.get("patches_replace", {}).values()
    return any(map(any, patches)) or bool(get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options))


def get_replaced_blocks(options: Options) -> dict[object, Any]:
    return options.get("patches_replace", {}).get("dit", {})


def get_patch_state(call: ModelCall) -> tuple[object, ...]:
    """Return which of the patches that act over a range of sigmas are active in `call`."""
    sigma_ranges = (control.sigma_range for control in find_control_patches(call.options))
    is_active = (low <= float(call.sigma[0]) <= high for high, low in sigma_ranges)
    return call.control is not None, frozenset(get_replaced_blocks(call.options)), *is_active


def find_control_patches(options: Options) -> list[Any]:
    """Return the Fun ControlNets of Qwen Image 2.1 in `options`. Each runs a copy of some blocks on its own hint."""
    controls: dict[Any, None] = {}
    for patch in get_replaced_blocks(options).values():
        while hasattr(getattr(patch, "control_patch", None), "control"):
            controls[patch.control_patch], patch = None, patch.previous
    return list(controls)


@contextmanager
def pack_control_hints(controls: list[Any], indices: torch.Tensor) -> Iterator[None]:
    """Pack the encoded hint of each of `controls` for one pass. Otherwise it would be resized to the packed latent."""
    hints = {control: control.control for control in controls if control.control is not None}
    try:
        for control, hint in hints.items():
            control.control = pack_tokens(hint, indices, 1)
        yield
    finally:
        for control, hint in hints.items():
            control.control = hint
