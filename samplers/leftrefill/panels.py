"""Square panels for training and novel view synthesis."""

import torch

from ...imaging.core.compositing import alpha_blend
from ...imaging.core.conversion import to_array
from ...imaging.core.geometry import Box, Size, scale_size
from ...imaging.core.placement import Placement, pad_to_panel, sample_crop
from ...imaging.core.resize import resize_tensor

WHITE = 1.0
WHITE_TOLERANCE = 0.12  # the error of a white background after a VAE round trip


def center_crop_square(image: torch.Tensor, side_length: int) -> torch.Tensor:
    """Return the central square of `image` [H, W, C], resized to `side_length` pixels."""
    size = Size.from_image(image)
    crop = Box.from_centered_size(Size(min(size), min(size)), size)
    return resize_tensor(image[crop.slices], Size(side_length, side_length)).clamp(0, 1)


def composite_over_white(image: torch.Tensor, alpha: torch.Tensor | None) -> torch.Tensor:
    """Return the RGB channels of `image` [H, W, C] over white. `alpha` is [H, W], or None if opaque."""
    rgb = image[..., :3]
    return rgb if alpha is None else torch.from_numpy(alpha_blend(WHITE, to_array(rgb), to_array(alpha)))


def letterbox_on_white(image: torch.Tensor, side_length: int) -> torch.Tensor:
    """Fit `image` [H, W, 3] into a white square of `side_length` pixels, keeping its aspect ratio."""
    size, panel_size = Size.from_image(image), Size(side_length, side_length)
    fitted_size = scale_size(size, size.compute_fit_scale(panel_size))
    placement = Placement(size, Box.from_size(size), Box.from_centered_size(fitted_size, panel_size), panel_size)
    return torch.from_numpy(pad_to_panel(sample_crop(to_array(image), placement), placement, WHITE))


def detect_foreground(panel: torch.Tensor) -> torch.Tensor:
    """Return a boolean mask [H, W] of the pixels of `panel` [H, W, 3] that are not white."""
    return panel.amin(-1) < WHITE - WHITE_TOLERANCE


def concatenate_panels(
    left: torch.Tensor, right: torch.Tensor, right_masks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (canvases [B, S, 2S, 3], masks [B, S, 2S]) from panels [B, S, S, 3] and `right_masks` [B, S, S]."""
    return torch.cat([left, right], 2), torch.cat([torch.zeros_like(right_masks), right_masks], 2)
