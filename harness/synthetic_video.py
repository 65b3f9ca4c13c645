"""Videos with known ground truth, rendered from real images by a simulated handheld camera."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import skimage.data
import torch
from scipy import ndimage

from ..imaging.core.geometry import Size, get_size
from ..imaging.core.masks import find_bounding_box
from ..imaging.core.transforms import create_pixel_grid, transform_points
from ..imaging.core.types import Array
from ..imaging.core.warp import sample_bilinear, warp_by_flow
from ..imaging.registration.optical_flow import estimate_dis_flow
from .metrics import compute_masked_psnr

SENSOR_NOISE_SIGMA = 1.5 / 255
QUANTIZATION_VARIANCE = 2 / 12 / 255**2  # of the difference of two 8-bit frames
VISIBLE_IMAGE_FRACTION = 0.72  # of the source image's side length, in each frame

# Maps points [H, W, 2] and a camera translation (right, down, forward) to coordinates in the source image.
type SceneGeometry = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class SyntheticVideo:
    ground_truth: torch.Tensor
    mask: torch.Tensor

    def compute_frame_psnr(self, result: torch.Tensor) -> torch.Tensor:
        """Return the PSNR [T] in dB of each frame of `result`, inside the mask."""
        triples = zip(result, self.ground_truth, self.mask.expand(len(result), -1, -1), strict=True)
        return torch.cat([compute_masked_psnr(*(part[None] for part in triple)) for triple in triples])

    @cached_property
    def frames(self) -> torch.Tensor:
        """The input frames, with magenta under the mask so that any leak of masked pixels is visible."""
        return torch.where(self.mask[..., None] > 0, torch.tensor([1.0, 0, 1]), self.ground_truth)


def compute_warping_error_ratio(result: torch.Tensor, video: SyntheticVideo) -> tuple[float, float]:
    """Return the RMS temporal warping error of `result` inside the mask, relative to the ground truth's.

    Frames are warped by the ground truth's optical flow. The values are (whole video, worst frame pair).
    """
    warping_errors = []
    for index, mask in enumerate(video.mask.expand(len(result), -1, -1)[:-1]):
        box = find_bounding_box(mask.numpy(), Size.from_image(result))
        assert box is not None
        window = box.expand(24, Size.from_image(result)).slices
        pairs = [
            [frame[window].numpy() for frame in frames[index : index + 2]] for frames in (result, video.ground_truth)
        ]
        flow, in_mask = estimate_dis_flow(pairs[1][0], pairs[1][1]), mask[window].numpy() > 0
        warping_errors.append(
            [
                np.square(current_frame - warp_by_flow(next_frame, flow))[in_mask].mean()
                for current_frame, next_frame in pairs
            ]
        )
    result_errors, expected_errors = np.array(warping_errors).T
    # A compressed video repeats static blocks exactly, so a step counts at least the error of rounding to 8 bits.
    step_ratios = result_errors / np.maximum(expected_errors, QUANTIZATION_VARIANCE)
    return float(result_errors.sum() / expected_errors.sum()) ** 0.5, float(step_ratios.max()) ** 0.5


def project_planar_scene(points: Array, translation: Array) -> Array:
    return points


def build_disparity_scene(disparity: Array) -> SceneGeometry:
    """Return a geometry that ray-marches `disparity` [H, W]. A translation of 1 is the stereo pair's baseline."""
    valid_mask = np.isfinite(disparity) & (disparity > 0)
    nearest_valid = ndimage.distance_transform_edt(~valid_mask, return_distances=False, return_indices=True)
    relative_disparity = cv2.medianBlur(disparity[tuple(nearest_valid)].astype(np.float32), 5)
    relative_disparity -= np.median(relative_disparity)
    center = np.array(get_size(relative_disparity)[::-1], np.float32) / 2

    def cast_rays(points: Array, translation: Array) -> Array:
        ray = (translation[:2] - translation[2] * (points - center) / center[0]).astype(np.float32)
        levels = np.linspace(relative_disparity.min() - 0.1, relative_disparity.max(), 24, dtype=np.float32)
        hit_disparity, step_size = np.full(get_size(points), levels[0]), levels[1] - levels[0]
        for level in levels:
            hit_disparity[sample_bilinear(relative_disparity, points + ray * level) >= level] = level
        for _ in range(6):
            step_size /= 2
            hit_disparity += step_size * (
                sample_bilinear(relative_disparity, points + ray * (hit_disparity + step_size)[..., None])
                >= hit_disparity + step_size
            )
        return np.asarray(points + ray * hit_disparity[..., None])

    return cast_rays


def load_motorcycle_scene() -> tuple[Array, SceneGeometry]:
    image, _, disparity = skimage.data.stereo_motorcycle()
    return image, build_disparity_scene(disparity)


def build_street_scene(image: Array) -> SceneGeometry:
    """Return a synthetic geometry for `image`: a ground plane, a distant wall and two near pillars."""
    x, y = (create_pixel_grid(get_size(image)) / get_size(image)[::-1]).transpose(2, 0, 1)
    pillars = 0.05 * (np.abs(x - 0.4) < 0.05) + 0.03 * (np.abs(x - 0.65) < 0.07)
    return build_disparity_scene(image.shape[1] * (0.01 + np.maximum(0.12 * (y - 0.55), pillars)))


def render_handheld_video(
    image: Array,
    size: Size,
    frame_count: int,
    scene: SceneGeometry = project_planar_scene,
    pan: float = 1,
    shake: float = 1,
    seed: int = 0,
) -> torch.Tensor:
    """Render [frame_count, H, W, 3] with pan, shake, roll, zoom, translation, and exposure and white balance drift.

    `pan`=1 moves across a fifth of `image` and one stereo baseline. Frames get sensor noise and 8-bit quantization.
    """
    rng, (height, width) = np.random.default_rng(seed), get_size(image)
    pixels: Array = image.astype(np.float32) / 255
    scale = VISIBLE_IMAGE_FRACTION * min(height / size.height, width / size.width)
    pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 * scale) if scale > 1.2 else pixels
    jitters, drifts = (
        ndimage.gaussian_filter1d(rng.normal(size=(frame_count, 12)), sigma, axis=0) * (3.5 * sigma) ** 0.5
        for sigma in (1.5, 8)
    )
    frames, grid = np.empty((frame_count, *size, 3), np.float32), create_pixel_grid(size) - np.float32(size[::-1]) / 2
    for frame, pan_position, jitter, drift in zip(
        frames, pan * np.linspace(-0.5, 0.5, frame_count), shake * jitters, shake * drifts, strict=True
    ):
        homography = np.eye(3)
        homography[:2] = cv2.getRotationMatrix2D(
            (0, 0), 0.15 * jitter[2] + 0.4 * drift[2], scale * (1 + 0.008 * drift[3])
        )
        homography[:2, 2] = width * (0.002 * jitter[:2] + 0.004 * drift[:2] + [0.2 * pan_position, 0])
        homography[2, :2] = -0.8 * homography[:2, 2] / (scale * size.width**2)
        points = transform_points(homography, grid) + np.float32([width, height]) / 2
        translation = (
            np.array([pan_position, 0.1 * pan_position, 0.2 * pan_position]) + 0.04 * drift[4:7] + 0.005 * jitter[4:7]
        )
        rendered = cv2.remap(
            pixels, scene(points, translation), None, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
        )
        gain = np.exp(0.07 * drift[7] + 0.005 * jitter[7] + 0.015 * drift[8:11] - 0.08).astype(np.float32)
        noise = SENSOR_NOISE_SIGMA * rng.standard_normal(rendered.shape, np.float32)
        frame[:] = np.rint(255 * (rendered * gain + noise).clip(0, 1)) / 255
    return torch.from_numpy(frames)


def make_moving_masks(
    size: Size, frame_count: int, start: float = 0.75, end: float = 0.25, height: float = 0.4
) -> torch.Tensor:
    """Return masks [frame_count, H, W] of an upright ellipse that crosses the frame and oscillates vertically.

    `start` and `end` are fractions of the frame's width, and `height` is a fraction of its height.
    """
    masks = np.zeros((frame_count, *size), np.float32)
    for index, (mask, x) in enumerate(zip(masks, np.linspace(start, end, frame_count), strict=True)):
        center = round(x * size.width), round((0.52 + 0.01 * np.sin(index / 2)) * size.height)
        cv2.ellipse(
            mask, center, (round(0.2 * height * size.height), round(height * size.height / 2)), 0, 0, 360, (1,), -1
        )
    return torch.from_numpy(masks)


def make_logo_mask(size: Size) -> torch.Tensor:
    """Return a static rectangular mask [1, H, W]."""
    mask = torch.zeros(1, *size)
    mask[
        :, round(0.3 * size.height) : round(0.42 * size.height), round(0.55 * size.width) : round(0.65 * size.width)
    ] = 1
    return mask
