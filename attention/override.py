"""An `optimized_attention_override` that preserves ComfyUI's kernel selection."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import torch

from ..families.conditioning import Options

ATTENTION_OVERRIDE_KEY = "optimized_attention_override"
# These kernels select key blocks by query index, which is invalid if queries are omitted or keys are added.
SPARSE_METHODS = ("comfy_kitchen_sol", "comfy_kitchen_spark")

type AttentionKernel = Callable[..., torch.Tensor]  # (query, key, value, heads, ...)


class AttentionOverride:
    """Calls `handler(kernel, query, key, value, heads, ...)` for each attention call of one forward pass.

    As in ComfyUI, `kernel` is the override in `options`, else the checkpoint's preferred kernel, else the backend.
    """

    def __init__(self, options: Options, handler: AttentionKernel):
        self.handler, self.previous_override = handler, options.get(ATTENTION_OVERRIDE_KEY)
        self.preferred_attention: Any = None  # the running layer's ComfyAttention
        if hasattr(self.previous_override, "container_function"):  # ComfyUI tests for the attribute's presence
            self.container_function = self.handle_containers

    def __call__(self, backend: AttentionKernel, *args: object, **kwargs: object) -> torch.Tensor:
        return self.handler(partial(self.run_kernel, backend), *args, **kwargs)

    def run_kernel(
        self, backend: AttentionKernel, query: torch.Tensor, key: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        kernel = backend
        if self.previous_override is not None:
            kernel = partial(self.previous_override, backend)
        elif self.preferred_attention is not None and not comfy.model_management.in_training:
            is_misaligned = self.preferred_attention.method in SPARSE_METHODS and query.shape[-2] != key.shape[-2]
            kernel = backend if is_misaligned else self.preferred_attention.function or backend
        return kernel(query, key, *args, **kwargs)

    def handle_containers(self, *args: Any, **kwargs: object) -> torch.Tensor:
        return self.handler(
            self.run_container_kernel, *(container.take() for container in args[:3]), *args[3:], **kwargs
        )

    def run_container_kernel(self, *args: object, **kwargs: object) -> torch.Tensor:
        containers = map(comfy.ldm.modules.attention.AttentionTensorContainer, args[:3])
        kernel: AttentionKernel = self.previous_override.container_function  # type: ignore[union-attr]
        return kernel(*containers, *args[3:], **kwargs)

    @contextmanager
    def track_preferred_kernels(self, network: torch.nn.Module) -> Iterator[None]:
        """Track the running layer of `network` with hooks: ComfyUI passes no `preferred_attention` to an override."""
        layers = [layer for layer in network.modules() if "comfy_attention" in layer._modules]
        with ExitStack() as hooks:
            if any(get_preferred_attention(layer).function is not None for layer in layers):
                for layer in layers:
                    hooks.enter_context(layer.register_forward_pre_hook(self.enter_layer))
            yield

    def enter_layer(self, layer: torch.nn.Module, _: object) -> None:
        self.preferred_attention = get_preferred_attention(layer)


def get_preferred_attention(layer: torch.nn.Module) -> Any:
    return layer.comfy_attention
