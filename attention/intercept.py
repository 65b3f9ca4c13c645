"""Dispatching a model's attention calls to a handler, preserving other node packs' patches and backends."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ..families.conditioning import Options
from ..families.family import FAMILIES, detect_family
from ..families.support import get_wrapping_hint
from ..families.token_layout import TokenLayout
from ..imaging.core.geometry import Size
from .block_tracker import BlockTracker
from .override import ATTENTION_OVERRIDE_KEY, AttentionKernel, AttentionOverride

SEAMLESS_TILING_KEY = "seamless_tiling"
ATTENTION_OWNER_KEY = "easel_attention"


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """One layer's attention inputs: [B, heads, tokens, C] or [B, tokens, heads * C], as the network has them."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    head_count: int
    image_slice: slice  # of the keys; excludes a transformer's text and reference tokens
    grid: Size
    layer_index: int  # zero-based, in execution order
    options: Options
    attend: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    references: tuple[tuple[slice, Size], ...] = ()  # token range and grid size of each reference latent
    query_offset: int = 0  # the first query's index among the keys; a causal prefix's queries are in another call

    def get_query_grid(self) -> torch.Tensor:
        """Return the image's queries as [..., height, width, channels]."""
        return self.reshape_to_grid(self.query, self.query_offset)

    def reshape_to_grid(self, tokens: torch.Tensor, offset: int = 0) -> torch.Tensor:
        """Return the image's range of `tokens`, which start at key `offset`, as [..., height, width, channels]."""
        image_tokens = tokens[..., self.image_slice.start - offset : self.image_slice.stop - offset, :]
        if image_tokens.shape[-2] != self.grid.height * self.grid.width:
            raise ValueError(
                f"{self.options[ATTENTION_OWNER_KEY]} requires a {self.grid} token grid, but another patch (such as "
                f"ToMe or reference-only) changed the token count to {image_tokens.shape[-2]}. Remove that patch."
            )
        return torch.unflatten(image_tokens, -2, self.grid)


AttentionHandler = Callable[[AttentionCall], torch.Tensor]


def intercept_attention(
    model: ModelPatcher, owner: str, handler: AttentionHandler, cross_attention_handler: AttentionHandler | None = None
) -> None:
    """Patch `model` in place, so the caller must pass a clone. `owner` names the feature in error messages.

    `handler` receives self-attention calls, and `cross_attention_handler` a U-Net's cross-attention calls.
    """
    network = model.get_model_object("diffusion_model")
    if (order := detect_family(network).token_order) is None:
        raise ValueError(
            f"{owner} supports {', '.join(family.name for family in FAMILIES if family.token_order)}, "
            f"and cannot act on {type(network).__name__}.{get_wrapping_hint(network)}"
        )
    if order != "picture only":
        check_no_seamless_tiling(model.model_options["transformer_options"], owner)

    # The training fingerprint hashes both wrappers' names, and this closure's values in variable name order.
    def apply_model(
        executor: WrapperExecutor,
        x: torch.Tensor,
        sigma: torch.Tensor,
        concat: torch.Tensor | None,
        context: torch.Tensor | None,
        control: object,
        options: Options,
        **kwargs: object,
    ) -> torch.Tensor:
        token_layout = None if order == "picture only" else TokenLayout.from_inputs(network, x, context, kwargs)
        interceptor = AttentionInterceptor(options, owner, handler, token_layout, cross_attention_handler)
        with interceptor.attach_to_network(executor.class_obj.diffusion_model):
            denoised = executor(x, sigma, concat, context, control, interceptor.options, **kwargs)
        if interceptor.pending_attention_types:
            raise ValueError(
                f"{owner} cannot act: another patch replaces every {min(interceptor.pending_attention_types)} layer "
                "of the model. Remove that patch."
            )
        return denoised

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, ATTENTION_OWNER_KEY, apply_model)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, ATTENTION_OWNER_KEY, uncompiled)


def check_no_seamless_tiling(options: Options, owner: str) -> None:
    """Reject SeamlessTiling, which computes a transformer's image attention without calling the override."""
    if options.get(SEAMLESS_TILING_KEY):
        raise ValueError(f"{owner} cannot work with SeamlessTiling, which replaces the image's attention. Remove it.")


def uncompiled(executor: WrapperExecutor, *args: object, **kwargs: object) -> object:
    """Run `executor` in eager mode: a compiled graph would freeze handler state that changes between passes."""
    with torch.compiler.set_stance("force_eager"):
        return executor(*args, **kwargs)


class AttentionInterceptor:
    """Dispatches the attention calls of one forward pass to the handlers. `token_layout` is None for a U-Net."""

    def __init__(
        self,
        options: Options,
        owner: str,
        self_attention_handler: AttentionHandler,
        token_layout: TokenLayout | None = None,
        cross_attention_handler: AttentionHandler | None = None,
    ):
        if ATTENTION_OWNER_KEY in options:
            raise ValueError(
                f"{options[ATTENTION_OWNER_KEY]} and {owner} both rearrange self-attention. Use one of them."
            )
        self.self_attention_handler = self_attention_handler
        self.cross_attention_handler = cross_attention_handler
        self.tracker = None if token_layout is None else BlockTracker(token_layout)
        self.override = AttentionOverride(options, self.dispatch_attention)
        self.grid, self.layer_index, self.in_self_attention = Size(0, 0), -1, False
        self.pending_attention_types = (
            {"self-attention"} if cross_attention_handler is None else {"self-attention", "cross-attention"}
        )
        self.options = {**options, ATTENTION_OWNER_KEY: owner, ATTENTION_OVERRIDE_KEY: self.override}
        if token_layout is not None:
            check_no_seamless_tiling(options, owner)
        else:
            patches = self.options["patches"] = dict(options.get("patches", {}))
            patches["attn1_patch"] = [*patches.get("attn1_patch", []), self.enter_self_attention]
            patches["attn1_output_patch"] = [self.leave_self_attention, *patches.get("attn1_output_patch", [])]

    @contextmanager
    def attach_to_network(self, network: torch.nn.Module) -> Iterator[None]:
        with (
            self.override.track_preferred_kernels(network),
            self.tracker.track_blocks(network) if self.tracker else nullcontext(),
        ):
            yield

    # ComfyUI's override hook does not distinguish self- from cross-attention, so two patches delimit self-attention.
    def enter_self_attention(self, query: object, key: object, value: object, options: Options) -> tuple[object, ...]:
        self.grid = Size(*options["activations_shape"][-2:])
        self.layer_index += 1
        self.in_self_attention = True
        return query, key, value

    def leave_self_attention(self, output: torch.Tensor, options: Options) -> torch.Tensor:
        if self.in_self_attention and options["sigmas"][0] == options["sample_sigmas"][0]:
            logging.warning(
                "%s skips block %s, whose self-attention another patch replaces.",
                options[ATTENTION_OWNER_KEY],
                options["block"],
            )
        self.in_self_attention = False
        return output

    def dispatch_attention(
        self,
        kernel: AttentionKernel,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        heads: int,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            return kernel(query, key, value, heads, *args, **kwargs)

        if self.tracker is None:
            image_slice = slice(0, (key if self.in_self_attention else query).shape[-2])
            call = AttentionCall(
                query, key, value, heads, image_slice, self.grid, self.layer_index, self.options, attend
            )
            if not self.in_self_attention:
                self.pending_attention_types.discard("cross-attention")
                return (
                    attend(query, key, value)
                    if self.cross_attention_handler is None
                    else self.cross_attention_handler(call)
                )
            self.in_self_attention = False
        else:
            layout, key_count = self.tracker.layout, key.shape[-2]
            # Gradient checkpointing repeats a block's forward pass after the hooks have been removed.
            block = self.tracker.match_image_attention(key_count)
            if self.tracker.is_tracking and (block is None or block.index < 0):
                return attend(query, key, value)
            image_slice, layer_index = layout.locate_image(key_count), 0 if block is None else block.index
            offset = key_count - query.shape[-2] if layout.order == "picture last" else 0
            references = tuple(zip(layout.locate_references(key_count), layout.reference_grids, strict=True))
            call = AttentionCall(
                query,
                key,
                value,
                heads,
                image_slice,
                layout.grid,
                layer_index,
                self.options,
                attend,
                references,
                offset,
            )

        owner = self.options[ATTENTION_OWNER_KEY]
        if len(query) != len(key):
            raise ValueError(f"{owner} cannot work with a patch that tiles attention (HyperTile). Remove it.")
        if (args[0] if args else kwargs.get("mask")) is not None:
            raise ValueError(f"{owner} cannot work with an attention mask (regional prompts). Remove it.")
        self.pending_attention_types.discard("self-attention")
        return self.self_attention_handler(call)
