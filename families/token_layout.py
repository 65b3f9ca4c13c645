"""The index ranges of text, image and reference tokens in a transformer's sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import cast

import torch

from ..imaging.core.geometry import Size
from .conditioning import Extras
from .family import Z_IMAGE, TokenOrder, detect_family
from .support import WRAPPING_HINT

# The arguments of ComfyUI's networks that carry references, or their positions.
REFERENCE_INPUTS = ("ref_latents", "image_slots", "ref_states", "ref_shapes", "ref_kv", "minimax_payload")


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of one forward pass. Those of the image, and of each reference, are in row-major order."""

    grid: Size
    reference_grids: tuple[Size, ...] = ()
    order: TokenOrder = "text first"
    text_length: int | None = None  # None if the text is whatever remains of the sequence
    reference_slots: Sequence[int] = ()  # the text index at which each reference is inserted, if not after the text

    @classmethod
    def from_inputs(
        cls, network: torch.nn.Module, latent: torch.Tensor, prompt: torch.Tensor | None, model_inputs: Extras
    ) -> "TokenLayout":
        """Return the layout for a transformer `network`, given the other keyword arguments of its forward pass."""
        if math.prod(latent.shape[2:-2]) > 1:
            raise ValueError(
                f"The latent of shape {list(latent.shape)} has several frames or layers. "
                "Pass each image as a separate batch item."
            )
        family, patch_size = detect_family(network), get_patch_size(network)
        grid = compute_token_grid(latent.shape, patch_size)
        reference_grids = tuple(
            compute_token_grid(shape, family.tokens.reference_patch_size or patch_size)
            for shape in get_reference_shapes(model_inputs, grid)
        )
        text_length = None
        if prompt is not None and family.tokens.has_causal_prefix:
            text_length = prompt.shape[1]
        if prompt is not None and family is Z_IMAGE:  # its sequence ends in padding
            check_z_image_inputs(latent, len(reference_grids))
            text_length = prompt.shape[1] + -prompt.shape[1] % cast(int, network.pad_tokens_multiple)
        order = cast(TokenOrder, family.token_order)
        return cls(grid, reference_grids, order, text_length, model_inputs.get("image_slots") or ())

    @property
    def image_token_count(self) -> int:
        return math.prod(self.grid)

    @property
    def reference_token_count(self) -> int:
        return sum(map(math.prod, self.reference_grids))

    @property
    def min_joint_length(self) -> int:
        """A lower bound on the key count of the image's attention call in a joint block."""
        return (self.text_length or 0) + self.image_token_count + self.reference_token_count

    def locate_image(self, length: int) -> slice:
        """Return the image's range in a joint block's queries, keys or rotary table of `length` tokens."""
        start = 0
        if self.order == "picture last":
            start = length - self.image_token_count
        elif self.order == "text first":
            start = self.text_length or length - self.image_token_count - self.reference_token_count
        return slice(start, start + self.image_token_count)

    def locate_references(self, key_count: int) -> list[slice]:
        """Return each reference's range in a joint block's keys."""
        image, token_counts = self.locate_image(key_count), [math.prod(grid) for grid in self.reference_grids]
        start = image.stop
        if self.order in ("picture last", "text between"):
            start = (image.start if self.order == "picture last" else key_count) - self.reference_token_count
        origins = [*self.reference_slots, *[start] * len(token_counts)]
        ranges = zip(origins, accumulate(token_counts, initial=0), token_counts, strict=False)
        return [slice(origin + offset, origin + offset + count) for origin, offset, count in ranges]


def check_z_image_inputs(latent: torch.Tensor, reference_count: int) -> None:
    if latent.ndim != 4:  # Ming-Image has Z-Image's architecture, with additional tokens
        raise ValueError(f"Easel cannot patch the attention of a layered Z-Image model. {WRAPPING_HINT}")
    if reference_count:
        raise ValueError(
            f"Easel cannot patch Z-Image's attention with reference latents ({reference_count} given). Remove them."
        )


def get_patch_size(network: torch.nn.Module) -> int:
    """Return the side length of one image token, in latent pixels."""
    return detect_family(network).tokens.patch_size or cast(int, network.patch_size)


def compute_token_grid(shape: Sequence[int], patch_size: int) -> Size:
    return Size(*(math.ceil(length / patch_size) for length in shape[-2:]))


def get_reference_shapes(model_inputs: Extras, grid: Size) -> Sequence[Sequence[int]]:
    """Return the latent shape of each reference in `model_inputs`. `grid` is the image's."""
    if (cached_kv := model_inputs.get("ref_kv")) is not None:  # MOSS-Image passes only the total token count
        reference_count, remainder = divmod(cached_kv.shape[-2], math.prod(grid))
        return [(1, cached_kv.shape[-2])] if remainder else [grid] * reference_count
    latents = model_inputs.get("ref_latents") or model_inputs.get("minimax_payload", {}).get("cond_video_latents", ())
    return model_inputs.get("ref_shapes") or [latent.shape for latent in latents]


def list_blocks(network: torch.nn.Module, paths: Sequence[str]) -> list[torch.nn.Module]:
    """Return the blocks in the lists at the attribute `paths` of `network`."""
    return [block for path in paths for block in attrgetter(path)(network)]


def get_reference_method(network: torch.nn.Module, model_inputs: Extras) -> str | None:
    """Return the references' position encoding for `model_inputs`, as named by Edit Model Reference Method."""
    default = getattr(getattr(network, "params", network), "default_ref_method", None)
    return model_inputs.get("ref_latents_method", default)
