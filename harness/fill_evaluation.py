"""The evaluation protocol for reference-based fills on real images, and the OpenCV baseline."""

import csv
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from skimage.metrics import structural_similarity

from ..imaging.core.geometry import Size
from ..imaging.core.masks import find_bounding_box
from ..imaging.core.types import Array
from .images import open_image, to_tensor
from .metrics import compute_masked_psnr

PAIRS_DIRECTORY = os.environ.get("EASEL_PAIRS")
HOLE_HALF_HEIGHT_FRACTIONS = (0.08, 0.18)


@dataclass(frozen=True)
class ReferenceFillCase:
    name: str
    ground_truth: torch.Tensor
    mask: torch.Tensor
    references: list[torch.Tensor]

    @property
    def target(self) -> torch.Tensor:
        return self.ground_truth.masked_fill(self.mask[..., None] > 0, 0.5)


class FillScores(NamedTuple):
    psnr: float
    ssim: float
    laplacian_ratio: float  # mean absolute Laplacian, relative to the ground truth's


def make_hole_mask(size: Size, x: float, y: float, half_height: float) -> torch.Tensor:
    """Return an elliptical mask [1, H, W].

    `x` and `y` are the center as fractions of the width and height; `half_height` is a fraction of the shorter side.
    """
    mask, radius = np.zeros(size, np.float32), half_height * min(size)
    cv2.ellipse(mask, (int(x * size.width), int(y * size.height)), (int(0.7 * radius), int(radius)), 0, 0, 360, 1, -1)
    return torch.from_numpy(mask)[None]


def read_cases(directory: Path, table: Path | None = None) -> Iterator[ReferenceFillCase]:
    """Yield two cases per row of `table` or `directory`/cases.csv (target, reference, further_references, x, y)."""
    for row in csv.DictReader((table or directory / "cases.csv").read_text(encoding="utf-8").splitlines()):
        names = [row["target"], row["reference"], *row["further_references"].split()]
        ground_truth, *references = (to_tensor(open_image(directory / name).convert("RGB"))[None] for name in names)
        for half_height in HOLE_HALF_HEIGHT_FRACTIONS:
            mask = make_hole_mask(Size.from_image(ground_truth), float(row["x"]), float(row["y"]), half_height)
            yield ReferenceFillCase(f"{names[0]}, {half_height}", ground_truth, mask, references)


def score_fill(result: torch.Tensor, ground_truth: torch.Tensor, mask: torch.Tensor) -> FillScores:
    """Score `result` against `ground_truth`, both [1, H, W, 3], inside `mask` [1, H, W]."""
    box = find_bounding_box(mask[0].numpy(), Size.from_image(ground_truth))
    assert box is not None
    window = box.expand(8, Size.from_image(ground_truth)).slices
    result_crop, expected_crop, in_mask = (
        result[0][window].numpy(),
        ground_truth[0][window].numpy(),
        mask[0][window].numpy() > 0,
    )
    ssim = structural_similarity(result_crop, expected_crop, channel_axis=2, data_range=1, full=True)[1][in_mask].mean()
    result_laplacian, expected_laplacian = (
        np.abs(cv2.Laplacian(image, -1))[in_mask].mean() for image in (result_crop, expected_crop)
    )
    return FillScores(
        float(compute_masked_psnr(result, ground_truth, mask)),
        float(ssim),
        float(result_laplacian / expected_laplacian),
    )


def fill_with_opencv(target: torch.Tensor, mask: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Fill with SIFT (6,000 keypoints at 1,600 px, ratio test 0.8), one MAGSAC homography and `seamlessClone`."""
    target_image, reference_image, hole_mask = (
        cv2.convertScaleAbs(tensor[0].numpy(), alpha=255) for tensor in (target, reference, mask)
    )

    def detect_features(image: Array) -> tuple[Array, Array]:
        scale = min(1600 / max(image.shape), 1)
        downscaled = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None, None, scale, scale, cv2.INTER_AREA)
        keypoints, descriptors = cv2.SIFT.create(6000).detectAndCompute(downscaled, None)
        return np.array([keypoint.pt for keypoint in keypoints]) / scale, descriptors

    (reference_points, reference_descriptors), (target_points, target_descriptors) = (
        detect_features(reference_image),
        detect_features(target_image),
    )
    matches = [
        best
        for best, second_best in cv2.BFMatcher().knnMatch(reference_descriptors, target_descriptors, 2)
        if best.distance < 0.8 * second_best.distance
    ]
    points = (
        reference_points[[match.queryIdx for match in matches]],
        target_points[[match.trainIdx for match in matches]],
    )
    warped = cv2.warpPerspective(
        reference_image, cv2.findHomography(*points, cv2.USAC_MAGSAC, 3)[0], hole_mask.shape[::-1]
    )
    # seamlessClone reads its boundary values just inside the mask, so the mask must extend past the gray pixels.
    hole_mask = cv2.dilate(hole_mask, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (17, 17)))
    left, top, width, height = cv2.boundingRect(hole_mask)
    cloned = cv2.seamlessClone(
        warped, target_image, hole_mask, (left + width // 2, top + height // 2), cv2.NORMAL_CLONE
    )
    return torch.from_numpy(cloned)[None] / 255
