"""The baseline for Clip Fill: registration by homographies, followed by a temporal median."""

import cv2
import numpy as np
import torch

from ..imaging.core.conversion import to_grayscale, to_uint8
from ..imaging.core.geometry import Size
from ..imaging.core.masks import build_inpaint_region
from ..imaging.core.transforms import get_crop_to_image_matrix
from ..imaging.core.types import Array

WINDOW_RADIUS_FRAMES, FRAME_STRIDE = 30, 2  # every second frame, up to one second in each direction


def estimate_frame_homographies(frames: Array, dilated_masks: list[Array]) -> list[Array]:
    """Return the homography from frame 0 to each frame, chained from Lucas-Kanade tracks outside `dilated_masks`."""
    homographies: list[Array] = [np.eye(3)]
    previous_gray = to_uint8(to_grayscale(frames[0]))
    for index in range(1, len(frames)):
        current_gray, feature_mask = (
            to_uint8(to_grayscale(frames[index])),
            255 - cv2.dilate(cv2.max(dilated_masks[index - 1], dilated_masks[index]), np.ones((21, 21))),
        )
        corners = cv2.goodFeaturesToTrack(previous_gray, 300, 0.01, 10, mask=feature_mask)
        tracked_corners, status, _ = cv2.calcOpticalFlowPyrLK(previous_gray, current_gray, corners, np.empty(0))
        homographies.append(
            cv2.findHomography(corners[status > 0], tracked_corners[status > 0], cv2.RANSAC, 1)[0] @ homographies[-1]
        )
        previous_gray = current_gray
    return homographies


def fill_with_temporal_median(
    video: torch.Tensor,
    masks: torch.Tensor,
    grow: int = 8,
    blend: int = 16,
    radius: int = WINDOW_RADIUS_FRAMES,
    stride: int = FRAME_STRIDE,
) -> torch.Tensor:
    """Fill `masks` in `video` [T, H, W, 3] with the median of every `stride`-th frame within `radius` frames.

    Only the mask's bounding box is warped. Each source frame is gain-matched, and pixels that no frame shows are
    inpainted with Telea's method. `grow` and `blend` are in pixels.
    """
    frames, size = video.numpy(), Size.from_image(video)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * grow + 1, 2 * grow + 1))
    dilated_masks = [cv2.dilate(to_uint8(mask), kernel) for mask in masks.numpy()] * (len(frames) // len(masks))
    homographies, results = estimate_frame_homographies(frames, dilated_masks), frames.copy()
    for index, result in enumerate(results):
        if (region := build_inpaint_region(masks[index % len(masks)].numpy(), size, grow, blend)) is None:
            continue
        crop, crop_size, weight = result[region.box.slices], region.box.size[::-1], region.weight
        unmasked, flat_indices = ~dilated_masks[index][region.box.slices], np.flatnonzero(weight)
        crop_to_first_frame = np.linalg.inv(homographies[index]) @ get_crop_to_image_matrix(region.box, region.box.size)
        source_indices = [
            source_index
            for source_index in range(index - radius, index + radius + 1, stride)
            if 0 <= source_index < len(frames)
        ]
        samples, sample_counts = (
            np.empty((len(source_indices), len(flat_indices), 3), np.float32),
            np.zeros(len(flat_indices), int),
        )
        for source_index, source_samples in zip(source_indices, samples, strict=True):
            matrix, inverse_flag = homographies[source_index] @ crop_to_first_frame, cv2.WARP_INVERSE_MAP
            warped = cv2.warpPerspective(frames[source_index], matrix, crop_size, flags=cv2.INTER_CUBIC | inverse_flag)
            invalid_mask = cv2.warpPerspective(
                dilated_masks[source_index],
                matrix,
                crop_size,
                flags=cv2.INTER_LINEAR | inverse_flag,
                borderValue=(255,),
            )
            overlap_mask = (invalid_mask == 0).view(np.uint8) & unmasked
            gain = (np.array(cv2.mean(crop, overlap_mask)[:3]) + 1e-3) / (
                np.array(cv2.mean(warped, overlap_mask)[:3]) + 1e-3
            )
            warped = cv2.transform(warped, np.diag(gain))
            cv2.copyTo(np.full_like(warped, np.inf), invalid_mask, warped)
            warped.reshape(-1, 3).take(flat_indices, 0, source_samples, "clip")
            sample_counts += invalid_mask.ravel()[flat_indices] == 0
        sorted_samples = np.ascontiguousarray(samples.transpose(1, 2, 0))
        sorted_samples.sort()
        pixel_indices = np.arange(len(flat_indices))
        filled, missing_mask = crop.copy(), np.zeros(region.box.size, np.uint8)
        filled.reshape(-1, 3)[flat_indices] = (
            sorted_samples[pixel_indices, :, (sample_counts - 1) // 2]
            + sorted_samples[pixel_indices, :, sample_counts // 2]
        ) / 2
        missing_mask.ravel()[flat_indices[sample_counts == 0]] = 1
        if missing_mask.any():
            filled[missing_mask > 0] = 0
            filled[missing_mask > 0] = (
                cv2.inpaint(to_uint8(filled), missing_mask, 3, cv2.INPAINT_TELEA)[missing_mask > 0] / 255
            )
        crop += (filled.clip(0, 1) - crop) * weight[..., None]
    return torch.from_numpy(results)
