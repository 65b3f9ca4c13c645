"""A cache that reuses an inversion when only the edited text has changed.

ComfyUI re-executes a node when any input of any upstream node changes, and Edit Prompts has both texts as inputs.
"""

from collections import deque
from dataclasses import is_dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from comfy.controlnet import ControlBase
from comfy.model_patcher import ModelPatcher

from .inversion import Inversion, InversionRequest, record_inversion
from .solver import SolverOptions

CACHE_SIZE_PER_MODEL = 2  # so that a graph can compare two settings
# A model's entries are freed when ComfyUI's cache releases the model.
INVERSION_CACHE: WeakKeyDictionary[ModelPatcher, deque[tuple[object, Inversion]]] = WeakKeyDictionary()


def get_or_record_inversion(model: ModelPatcher, request: InversionRequest, options: SolverOptions) -> Inversion:
    inputs, entries = (request, options), INVERSION_CACHE.setdefault(model, deque(maxlen=CACHE_SIZE_PER_MODEL))
    for cached_inputs, inversion in entries:
        if is_deep_equal(cached_inputs, inputs):
            return inversion
    entries.append((inputs, record_inversion(model, request, options)))
    return entries[-1][1]


def is_deep_equal(first: Any, second: Any) -> bool:
    """Compare recursively by value. Distinct objects of an unsupported type are unequal, which is only a cache miss."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, torch.Tensor):
        return first.device == second.device and first.equal(second)
    if isinstance(first, ControlBase) or is_dataclass(first):
        return is_deep_equal(vars(first), vars(second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_deep_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(is_deep_equal, first, second))
    return isinstance(first, int | float | str | torch.device) and first == second
