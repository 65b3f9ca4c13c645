"""A model that tolerates a KV cache badly, made from a trained one without changing its exact results."""

import math
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ..attention.override import ATTENTION_OVERRIDE_KEY


def add_key_drift(model: ModelPatcher, rate: float) -> ModelPatcher:
    """Return a Flux `model` whose keys are multiplied, and queries divided, by exp(`rate` * sigma).

    The factors cancel within a pass, but not against keys that were cached at another sigma.
    """

    def run_with_scaled_keys(
        executor: WrapperExecutor, x: torch.Tensor, sigma: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        *leading_args, options = args
        factor, override = math.exp(rate * float(sigma[0])), options.get(ATTENTION_OVERRIDE_KEY)

        def attend(backend: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            inputs = query / factor, key * factor, *args
            return backend(*inputs, **kwargs) if override is None else override(backend, *inputs, **kwargs)

        return executor(x, sigma, *leading_args, options | {ATTENTION_OVERRIDE_KEY: attend}, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "key_drift", run_with_scaled_keys)
    return model
