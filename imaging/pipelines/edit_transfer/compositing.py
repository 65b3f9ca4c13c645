"""Blending an aligned result into the original, at the original's resolution."""

from ...core.compositing import alpha_blend
from ...core.geometry import Box, get_size
from ...core.resize import resize_image
from ...core.types import Array
from ...core.warp import upsample_box
from ...photometric.grain import match_grain
from ...photometric.local_affine_color import LocalAffineModel
from ...registration.aligned_pair import AlignedPair
from .edit_mask import EditMask
from .relighting import fit_relighting


def composite_edit(image: Array, weight: Array, result: Array, pair: AlignedPair, edit_mask: EditMask) -> Array | None:
    """Blend `result` into `image` in place by [H, W] `weight`, which is `edit_mask` at the size of `image`.

    For a global relighting, return the weight of the original's detail at `pair.size`, and otherwise None.
    """
    if not edit_mask.weight.any():
        return None
    size, shared_size = get_size(image), pair.registration.shared_size
    aligned = pair.remove_color_drift(pair.registration.warp_to_original(result, shared_size), edit_mask.weight == 0)
    model = None
    if edit_mask.is_global or shared_size != size:  # a local edit at full resolution has no detail to gain
        model = fit_relighting(pair.original, resize_image(aligned, pair.size), pair.overlap_mask, edit_mask)
    is_restyle = edit_mask.is_global and model is None  # which has its own grain
    for box in edit_mask.compute_component_boxes(size):
        blend_box(image, weight[box.slices], aligned, box, model, with_grain=not is_restyle)
    return model.confidence if model is not None and edit_mask.is_global else None


def blend_box(
    image: Array, weight: Array, aligned: Array, box: Box, model: LocalAffineModel | None, *, with_grain: bool
) -> None:
    """Blend upsampled `aligned` into `box` of `image`. Where `model` is confident, relight `image` instead."""
    size, rgb = get_size(image), image[box.slices][..., :3]
    if model is not None:  # computed first, so that at most two full-resolution copies exist at once
        relit = upsample_box(model.gain, size, box)
        relit *= rgb
        relit += upsample_box(model.offset, size, box)
    patch = upsample_box(aligned, size, box)
    if with_grain:
        match_grain(patch, rgb, weight)
    if model is not None:
        alpha_blend(patch, relit, upsample_box(model.confidence, size, box), out=patch)
    if weight.min() == 1:
        patch.clip(0, 1, out=rgb)
    else:
        alpha_blend(rgb, patch.clip(0, 1, out=patch), weight, out=rgb)
