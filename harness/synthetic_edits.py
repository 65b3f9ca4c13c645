"""Synthetic edits with known masks, and the misregistration and color cast that an instruction model adds."""

import cv2
import numpy as np
import torch
from torch.nn import functional

from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_tensor
from ..nodes.edit.editing import PasteEdit
from .calls import call_node


def make_ellipse_mask(size: Size, x: float = 0.55, y: float = 0.55, radius: float = 0.14) -> torch.Tensor:
    """Return an elliptical boolean mask [H, W].

    `x` and `y` are the center as fractions of the width and height; `radius` is the half-height as a fraction of the
    shorter side.
    """
    rows, columns = torch.arange(size.height)[:, None] - y * size.height, torch.arange(size.width) - x * size.width
    return rows**2 + (columns / 0.8) ** 2 < (radius * min(size)) ** 2


def recolor_region(image: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask[..., None], image * torch.tensor([0.6, 0.45, 0.7]) + torch.tensor([0.1, 0, 0.3]), image)


def replace_region(image: torch.Tensor, mask: torch.Tensor, replacement: torch.Tensor) -> torch.Tensor:
    return torch.where(mask[..., None], resize_tensor(replacement, Size.from_image(image)).clamp(0, 1), image)


def apply_evening_light(image: torch.Tensor) -> torch.Tensor:
    """Multiply `image` by a warm illumination that decreases from left to right."""
    return image * torch.linspace(0.95, 0.45, image.shape[1])[:, None] * torch.tensor([1.0, 0.7, 0.45])


def simulate_editor_output(
    image: torch.Tensor, size: Size, zoom: float = 1.02, shift: float = 0.006, color_cast: float = 1
) -> torch.Tensor:
    """Resize `image` to `size`, zoom it about its center, shift it, add a color cast and quantize it to 8 bits.

    `shift` is a fraction of the width, and `color_cast` is a multiple of an instruction model's typical cast.
    """
    resized = resize_tensor(image[..., :3], size).contiguous().numpy()
    x, y = ((1 - zoom) * (side_length - 1) / 2 for side_length in size[::-1])
    affine_matrix = np.array([[zoom, 0, x + shift * size.width], [0, zoom, y - shift * size.width / 2]])
    warped = torch.from_numpy(
        cv2.warpAffine(resized, affine_matrix, size[::-1], flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
    )
    gain = 1 + color_cast * torch.tensor([0.04, 0, -0.04])
    color_shifted = warped * gain + color_cast * torch.tensor([0.01, 0.015, -0.005])
    return (color_shifted.clamp(0, 1) * 255).round() / 255


def select_distant_pixels(mask: torch.Tensor, min_distance_fraction: float = 0.02) -> torch.Tensor:
    """Return the pixels farther from `mask` than `min_distance_fraction` of the longer side."""
    distance = cv2.distanceTransform((~mask).byte().numpy(), cv2.DIST_L2, 5)
    return torch.from_numpy(distance > min_distance_fraction * max(mask.shape))


def compute_iou(first_mask: torch.Tensor, second_mask: torch.Tensor) -> float:
    """Return the intersection over union of two boolean masks."""
    return float((first_mask & second_mask).sum() / (first_mask | second_mask).sum())


def make_latent_region(mask: torch.Tensor) -> torch.Tensor:
    """Return `mask` as FreeInv KSampler's `region`: on the latent grid, dilated by two latent pixels."""
    return functional.max_pool2d(functional.max_pool2d(mask[None].float(), 8), 5, 1, 2)


def run_paste_edit(original: torch.Tensor, result: torch.Tensor, **inputs: object) -> tuple[torch.Tensor, torch.Tensor]:
    images, masks = call_node(PasteEdit, original=original[None], result=result[None], **inputs)
    return images[0], masks[0]
