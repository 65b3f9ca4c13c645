"""Synthetic images, masks and references of any size, for timing."""

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
import skimage.data
import torch

from ..harness.images import load_stereo_motorcycle
from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_image, resize_tensor
from ..imaging.core.types import Array

TILE_SIZE = Size(400, 600)
NOISE_SIGMA = 0.01


@dataclass(frozen=True)
class SyntheticInputs:
    images: torch.Tensor
    mask: torch.Tensor
    references: torch.Tensor


@cache
def build_photo_mosaic() -> Array:
    """Return a 2x2 mosaic of photos on which the nodes' speed was not tuned."""
    images = skimage.data.coffee(), skimage.data.rocket(), skimage.data.immunohistochemistry(), skimage.data.astronaut()
    tiles = [resize_image(image.astype(np.float32) / 255, TILE_SIZE) for image in images]
    return np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])


def render_view(
    output: torch.Tensor, rotation_degrees: float, pan_fraction: float, exposure: float, rng: np.random.Generator
) -> None:
    """Warp the center of the mosaic into `output` [H, W, 3], and add Gaussian noise."""
    height, width = Size.from_image(output)
    center: Array = np.array([TILE_SIZE.width * (1 + pan_fraction), TILE_SIZE.height])
    affine_matrix: Array = cv2.getRotationMatrix2D(center.tolist(), rotation_degrees, 0.65 * width / TILE_SIZE.width)
    affine_matrix[:, 2] = affine_matrix[:, 2] + np.array([width, height]) / 2 - center
    cv2.warpAffine(exposure * (0.1 + 0.8 * build_photo_mosaic()), affine_matrix, (width, height), output.numpy())
    noise = torch.from_numpy(NOISE_SIGMA * rng.standard_normal((61, width, 3), np.float32))
    for rows in output.split(len(noise)):
        rows += noise[: len(rows)]


def draw_disk_mask(size: Size, centers: Array, radius_fraction: float) -> torch.Tensor:
    """Return antialiased disks at `centers` [N, 2], as (x, y) fractions of `size`. The radius is relative to height."""
    mask = np.zeros(size, np.uint8)
    for x, y in centers * size[::-1]:
        cv2.circle(mask, (round(x), round(y)), round(radius_fraction * size.height), 255, -1, cv2.LINE_AA)
    return torch.from_numpy(mask) / 255


def generate_inputs(
    megapixels: float, hole_count: int = 1, reference_count: int = 1, frame_count: int = 1
) -> SyntheticInputs:
    """Return inputs whose holes cover 2% of the image in total. In a video the camera pans and the holes move."""
    rng, height = np.random.default_rng(0), round(math.sqrt(megapixels * 1e6 / 1.5))
    size, centers = Size(height, height * 3 // 2), rng.uniform(0.15, 0.85, (hole_count, 2))
    inputs = SyntheticInputs(
        torch.empty(frame_count, *size, 3), torch.empty(frame_count, *size), torch.empty(reference_count, *size, 3)
    )
    for frame_index, (image, mask) in enumerate(zip(inputs.images, inputs.mask, strict=True)):
        displacement = math.sin(frame_index / 20)
        render_view(image, 0, 0.1 * displacement, 1, rng)
        mask.copy_(draw_disk_mask(size, centers + np.array([0.1 * displacement, 0]), 0.1 / math.sqrt(hole_count)))
    for reference in inputs.references:
        rotation_degrees, pan_fraction, exposure = rng.uniform((-6, -0.1, 0.7), (6, 0.1, 1)).tolist()
        render_view(reference, rotation_degrees, pan_fraction, exposure, rng)
    return inputs


def build_enlarged_pair(size: Size, hole_size: Size) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the stereo sample resized to `size` as (target, mask, reference), with one hole of `hole_size`."""
    left_image, _, right_image = load_stereo_motorcycle()
    mask = torch.zeros(1, *size)
    top, left = size.height // 3, size.width // 2
    mask[:, top : top + hole_size.height, left : left + hole_size.width] = 1
    return (
        resize_tensor(left_image[0], size).clamp_(0, 1)[None],
        mask,
        resize_tensor(right_image[0], size).clamp_(0, 1)[None],
    )
