"""The computational cost of a transformer's sampling run in query tokens, which unlike time is machine-independent."""

from collections.abc import Callable

import torch
from comfy.model_patcher import ModelPatcher

from ..attention.override import ATTENTION_OVERRIDE_KEY


def attach_query_counter(model: ModelPatcher) -> tuple[ModelPatcher, list[int]]:
    """Return a clone of `model`, and a list to which each attention call appends its number of query tokens."""
    model, query_counts = model.clone(), list[int]()

    def count_queries(
        backend: Callable[..., torch.Tensor], query: torch.Tensor, *args: object, **kwargs: object
    ) -> object:
        query_counts.append(len(query) * query.shape[-2])
        return backend(query, *args, **kwargs)

    model.model_options["transformer_options"][ATTENTION_OVERRIDE_KEY] = count_queries
    return model, query_counts
