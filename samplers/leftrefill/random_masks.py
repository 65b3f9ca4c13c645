"""LeftRefill's random training masks for a square panel (1 = inpaint).

The stroke widths are the authors', as fractions of the side length.
"""

import math
import random

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from ...imaging.core.conversion import to_array
from ...imaging.core.geometry import Size
from ...imaging.core.masked_image import MaskedImage
from ...imaging.core.masks import find_bounding_box
from ...imaging.core.opencv import cv2
from ...imaging.registration.features import detect_sift_features, match_features

Point = tuple[float, float]
# Threshold of Lowe's ratio test. The authors instead keep matches above 0.8 of a learned matcher's best confidence.
MAX_MATCH_DISTANCE_RATIO = 0.7
MIN_MATCH_COUNT = 10


def draw_polyline(points: list[Point], width: float, side_length: int) -> torch.Tensor:
    """Return a square mask of `side_length` with a round-capped polyline of `width` pixels through `points` (x, y)."""
    image = Image.new("F", (side_length, side_length))
    drawing = ImageDraw.Draw(image)
    drawing.line(points, 1, round(width))
    for x, y in points:
        drawing.ellipse((x - width / 2, y - width / 2, x + width / 2, y + width / 2), 1)
    return torch.from_numpy(np.array(image))


def generate_stroke_mask(rng: random.Random, side_length: int) -> torch.Tensor:
    """Return a square mask of `side_length` pixels with one to three random polylines."""
    strokes = []
    for _ in range(rng.randint(1, 3)):
        points = [(rng.uniform(0, side_length), rng.uniform(0, side_length)) for _ in range(rng.randint(2, 4))]
        strokes.append(draw_polyline(points, side_length * rng.uniform(0.1, 0.27), side_length))
    return torch.stack(strokes).amax(0)


def generate_object_mask(rng: random.Random, subject_mask: torch.Tensor) -> torch.Tensor | None:
    """Return a mask [S, S] that covers boolean `subject_mask` [S, S] and hides its outline, or None if it is empty."""
    side_length = len(subject_mask)
    box = find_bounding_box(subject_mask.numpy())
    if box is None:
        return None
    dilated_mask = ndimage.distance_transform_edt(~subject_mask.numpy()) <= side_length * rng.uniform(10, 25) / 512
    box = box.expand(round(max(box.size) * rng.uniform(0.05, 0.2) / 2), Size(side_length, side_length))
    points = [(rng.uniform(box.left, box.right), rng.uniform(box.top, box.bottom)) for _ in range(rng.randint(20, 45))]
    polyline_mask = draw_polyline([*points, points[0]], side_length * rng.uniform(80, 140) / 512, side_length)
    return torch.maximum(polyline_mask, torch.from_numpy(dilated_mask))


def generate_matching_mask(rng: random.Random, target: torch.Tensor, reference: torch.Tensor) -> torch.Tensor | None:
    """Return LeftRefill's matching-based mask [S, S], a polyline through points of `target` that match `reference`.

    The points are SIFT matches that are RANSAC inliers of a fundamental matrix. Return None if there are fewer than
    `MIN_MATCH_COUNT`.
    """
    side_length = len(target)
    target_points, reference_points = match_features(
        detect_sift_features(MaskedImage(to_array(target))),
        detect_sift_features(MaskedImage(to_array(reference))),
        MAX_MATCH_DISTANCE_RATIO,
    )
    if len(target_points) < MIN_MATCH_COUNT:
        return None
    _, inliers = cv2.findFundamentalMat(target_points, reference_points, cv2.FM_RANSAC, side_length / 256)
    if inliers is None or inliers.sum() < MIN_MATCH_COUNT:
        return None
    inlier_points = torch.from_numpy(target_points[inliers[:, 0] > 0]).float()
    bounds_origin, bounds_size = inlier_points.amin(0), inlier_points.amax(0) - inlier_points.amin(0)
    window_size = bounds_size * min(
        side_length * math.sqrt(rng.uniform(0.2, 0.5) / max(float(bounds_size.prod()), 1)), 1
    )
    window_origin = bounds_origin + (bounds_size - window_size) * torch.tensor([rng.random(), rng.random()])
    window_points = [
        (x, y)
        for x, y in inlier_points[
            ((inlier_points >= window_origin) & (inlier_points <= window_origin + window_size)).all(1)
        ].tolist()
    ]
    if len(window_points) < MIN_MATCH_COUNT:
        return None
    points = rng.sample(window_points, min(rng.randint(15, 30), len(window_points)))
    return draw_polyline([*points, points[0]], side_length * rng.uniform(35, 69) / 256, side_length)
