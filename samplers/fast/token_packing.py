"""A model call reduced to selected image tokens, which are packed into a latent one token high."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from comfy.ldm.common_dit import pad_to_patch_size
from einops import rearrange
from torch.utils._pytree import tree_map_only

from ...families.conditioning import DISABLED_PREFIX_CACHE, PREFIX_CACHE_KEY, Extras, Options
from ...families.family import detect_family
from ...families.token_layout import REFERENCE_INPUTS, compute_token_grid, get_patch_size

ATTENTION_MASK_INPUTS = ("attention_mask", "context_attention_bias")  # the cache has the full pass's mask
TO_TOKENS, FROM_TOKENS = "... (h y) (w x) -> ... y (h w) x", "... y (h w) x -> ... (h y) (w x)"


@dataclass(frozen=True, eq=False)
class ModelCall:
    """The arguments of ComfyUI's `apply_model`."""

    x: torch.Tensor
    sigma: torch.Tensor
    concat: torch.Tensor | None
    prompt: torch.Tensor | None
    control: dict[str, list[torch.Tensor | None]] | None
    options: Options
    model_inputs: Extras

    def run_model(self, executor: Callable[..., torch.Tensor]) -> torch.Tensor:
        return executor(self.x, self.sigma, self.concat, self.prompt, self.control, self.options, **self.model_inputs)

    def disable_prefix_cache(self) -> "ModelCall":
        """Return this call without Qwen Image 2.1's own cache, whose keys and values would be stored twice."""
        model_inputs = {name: value for name, value in self.model_inputs.items() if name != PREFIX_CACHE_KEY}
        return replace(self, options=self.options | DISABLED_PREFIX_CACHE, model_inputs=model_inputs)


def pack_tokens(latent: torch.Tensor, indices: torch.Tensor, patch_size: int) -> torch.Tensor:
    """Return the patches of `latent` [..., H, W] at row-major `indices`, as [..., patch_size, count * patch_size]."""
    return split_patches(latent, patch_size)[..., indices.to(latent.device), :].flatten(-2)


def unpack_tokens(packed: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor, patch_size: int) -> torch.Tensor:
    """Return a copy of `latent` in which the patches at `indices` are replaced by those of `packed`."""
    patches = split_patches(latent, patch_size).index_copy(-2, indices, packed.unflatten(-1, (-1, patch_size)))
    merged = rearrange(patches, FROM_TOKENS, h=compute_token_grid(latent.shape, patch_size).height)
    return merged[..., : latent.shape[-2], : latent.shape[-1]]


def split_patches(latent: torch.Tensor, patch_size: int) -> torch.Tensor:
    padded = pad_to_patch_size(latent, (1,) * (latent.ndim - 4) + (patch_size, patch_size))
    return rearrange(padded, TO_TOKENS, y=patch_size, x=patch_size)


def pack_model_call(
    network: torch.nn.Module, call: ModelCall, indices: torch.Tensor, keep_references: bool
) -> ModelCall:
    """Return `call` for the image tokens at `indices`, with a one-token prompt unless the blocks cross-attend to it."""
    pack = partial(pack_tokens, indices=indices, patch_size=get_patch_size(network))
    dropped_inputs = ATTENTION_MASK_INPUTS if keep_references else ATTENTION_MASK_INPUTS + REFERENCE_INPUTS
    model_inputs = {name: value for name, value in call.model_inputs.items() if name not in dropped_inputs}
    prompt = call.prompt
    if "txt_states" in model_inputs:  # Flux 3 embeds its prompt once per run
        model_inputs["txt_states"] = model_inputs["txt_states"][:, -1:]
    elif prompt is not None and not detect_family(network).tokens.has_cross_attention:
        prompt = prompt[:, -1:]
    grid = compute_token_grid(call.x.shape, get_patch_size(network))
    patches = dict(call.options.get("patches", {}))
    patches["double_block"] = [
        partial(run_patch_on_full_image, patch, call.x, indices, grid.height * grid.width)
        for patch in patches.get("double_block", ())
    ]
    return replace(
        call,
        x=pack(call.x),
        concat=None if call.concat is None else pack(call.concat),
        prompt=prompt,
        control=tree_map_only(torch.Tensor, lambda residual: residual[:, indices], call.control),
        options=call.options | {"patches": patches},
        model_inputs=model_inputs,
    )


def run_patch_on_full_image(
    patch: Callable[[Options], Options], x: torch.Tensor, indices: torch.Tensor, token_count: int, args: Options
) -> Options:
    """Run a per-token `double_block` patch, such as a DiffSynth ControlNet, with the tokens at their own indices."""
    tokens = args["img"]
    image = tokens.new_zeros(len(tokens), token_count, tokens.shape[-1])
    image[:, indices] = tokens[:, : len(indices)]
    outputs = patch(args | {"img": image, "x": x})
    tokens[:, : len(indices)] = outputs["img"][:, indices]
    return outputs | {"img": tokens}
