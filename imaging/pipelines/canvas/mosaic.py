"""One left panel blended from several warped references, so that a single canvas serves for all of them."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import softmax

from ...core.arrays import apply_linear_ramp, compute_squared_norm, get_max_channel
from ...core.compositing import NEUTRAL_GRAY, alpha_blend
from ...core.conversion import to_array
from ...core.filters import apply_normalized_convolution
from ...core.geometry import get_size
from ...core.placement import pad_to_panel
from ...core.progress import track_progress
from ...core.resize import resize_image
from ...core.types import Array, BoolMask
from ...photometric.color_transform import CLIPPING_LEVEL, apply_color_transform, fit_color_transform
from .layout import Layout, TargetPanel

HIGHLIGHT_LEVEL = 0.8
COMPARISON_STRIDE = 4
SELECTION_SIGMA_FRACTION = 1 / 24  # of the panel's height
SQUARED_ERROR_FLOOR = 1e-3
RANK_PENALTY = 1.3  # the factor by which a reference's error must beat that of the one before it
SOFTMAX_INVERSE_TEMPERATURE = 16  # high, since a mix of slightly misaligned references shows double edges


def match_exposure(target: Array, panel: Array, valid_mask: BoolMask) -> Array:
    """Give `panel` the colors of `target`. Clipped highlights keep theirs, since darkening would turn them gray."""
    matched = apply_color_transform(panel, fit_color_transform(panel, target, valid_mask))
    return alpha_blend(matched, panel, apply_linear_ramp(get_max_channel(panel), HIGHLIGHT_LEVEL, CLIPPING_LEVEL))


def blend_mosaic(panels: Array, valid_masks: BoolMask, target: Array, target_mask: BoolMask) -> Array:
    """Blend [views, H, W, 3] `panels` by a softmin of each one's local error from the consensus.

    The consensus is `target` inside `target_mask`, and elsewhere the median of the views that `valid_masks` allow.
    """
    panels = np.stack(
        [match_exposure(target, p, mask & target_mask) for p, mask in zip(panels, valid_masks, strict=True)]
    )
    grid = np.s_[::COMPARISON_STRIDE, ::COMPARISON_STRIDE]
    samples, masks = panels[:, *grid], valid_masks[:, *grid]
    median = torch.from_numpy(np.where(masks[..., None], samples, np.nan)).nanquantile(0.5, 0).nan_to_num().numpy()
    errors, logits = compute_squared_norm(samples - np.where(target_mask[grid][..., None], target[grid], median)), []
    for rank, mask in enumerate(masks):
        error = apply_normalized_convolution(errors[rank], mask, SELECTION_SIGMA_FRACTION * len(mask))
        logit = -SOFTMAX_INVERSE_TEMPERATURE * np.log((error + SQUARED_ERROR_FLOOR) * RANK_PENALTY**rank)
        logits.append(resize_image(logit, get_size(target)))
    blended = np.einsum("vhw,vhwc->hwc", softmax(np.where(valid_masks, logits, -1e4), 0), panels)
    return np.where(valid_masks.any(0)[..., None], blended, NEUTRAL_GRAY).clip(0, 1)


def can_build_mosaic(layout: Layout) -> bool:
    return layout.view_count > 1 and all(view.is_warped for target in layout.targets for view in target.used_views)


def build_mosaic_panel(target: TargetPanel, panels: Array) -> Array:
    window, valid_masks = (
        target.placement.destination_box.slices,
        [view.warped.valid_mask for view in target.used_views],
    )
    panels = panels[list(target.is_view_used)][:, *window]
    mosaic = blend_mosaic(panels, np.stack(valid_masks), target.panel[window], ~target.mask[window])
    return pad_to_panel(mosaic, target.placement, NEUTRAL_GRAY)


def build_mosaic_canvases(canvases: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, Layout]:
    """Return one canvas for each target of `layout`, and the layout of those."""
    views_by_target, seam = np.split(to_array(canvases[..., :3]), len(layout.targets)), layout.seam_column
    mosaics = [
        np.hstack([build_mosaic_panel(target, views[:, :, :seam]), views[0, :, seam:]])
        for target, views in zip(track_progress(layout.targets, 0.3), views_by_target, strict=True)
    ]
    targets = tuple(replace(target, views=target.views[:1], is_view_used=(True,)) for target in layout.targets)
    return torch.from_numpy(np.stack(mosaics)), replace(layout, targets=targets)
