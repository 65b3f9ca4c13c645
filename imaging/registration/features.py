"""SIFT features, and their matches between two images of any scale and rotation."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ..core.arrays import compute_squared_norm
from ..core.conversion import to_grayscale, to_uint8
from ..core.geometry import Box, compute_geometric_mean_side, limit_area
from ..core.masked_image import MaskedImage, crop_masked_image
from ..core.morphology import compute_distance_transform
from ..core.opencv import cv2
from ..core.push_pull import push_pull_fill
from ..core.transforms import get_box_center, get_crop_to_image_matrix, transform_points
from ..core.types import Array

WORKING_RESOLUTION = 520
HIGH_WORKING_RESOLUTION = 1000
MAX_FEATURE_COUNT = 2000  # at `WORKING_RESOLUTION`, and in proportion at others
SIFT_CONTRAST_THRESHOLD = 0.02


class Features(NamedTuple):
    points: Array  # [N, 2], in pixels of the full image
    descriptors: Array  # [N, 128], of unit length


class Matches(NamedTuple):
    target_points: Array  # [N, 2]
    reference_points: Array  # [N, 2]

    def select_subset(self, indices: Array) -> "Matches":
        """Return the matches at integer or boolean `indices`."""
        return Matches(self.target_points[indices], self.reference_points[indices])


def detect_sift_features(image: MaskedImage, resolution: int = WORKING_RESOLUTION, box: Box | None = None) -> Features:
    """Return RootSIFT features (Arandjelović and Zisserman, 2012) of `box`, resized to about `resolution` squared."""
    box = box or Box.from_size(image.size)
    size = limit_area(box.size, resolution, max_scale=2)
    rgb, valid_mask = crop_masked_image(image, box, size)
    gray = to_grayscale(rgb) if valid_mask.all() else push_pull_fill(to_grayscale(rgb), valid_mask)
    # Contrast stretching gives a dark image as many features as a bright one.
    black, white = np.percentile(gray[::4, ::4], [0.5, 99.5]).tolist()
    gray = to_uint8((gray - black) / max(white - black, 0.05))
    sift = cv2.SIFT.create(
        MAX_FEATURE_COUNT * resolution // WORKING_RESOLUTION,
        contrastThreshold=SIFT_CONTRAST_THRESHOLD,
        enable_precise_upscale=True,
    )
    keypoints, descriptors = sift.detectAndCompute(gray, (compute_distance_transform(~valid_mask) > 2).view(np.uint8))
    if not keypoints:
        return Features(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32))
    points = transform_points(get_crop_to_image_matrix(box, size), np.array(cv2.KeyPoint.convert(keypoints)))
    return Features(points, np.sqrt(descriptors / np.maximum(descriptors.sum(1, keepdims=True), 1)))


def match_features(target: Features, reference: Features, ratio: float = 0.85) -> Matches:
    """Return the mutual nearest neighbors that pass Lowe's ratio test at `ratio`."""
    if min(len(target.points), len(reference.points)) < 2:
        return Matches(target.points[:0], reference.points[:0])
    # After a product in NumPy, OpenBLAS's threads would busy-wait on the cores that the next stages need.
    similarity = (torch.from_numpy(target.descriptors) @ torch.from_numpy(reference.descriptors).T).numpy()
    rows, nearest = np.arange(len(similarity)), similarity.argmax(1)
    best = similarity[rows, nearest]
    is_mutual = best >= similarity.max(0)[nearest]
    similarity[rows, nearest] = -1
    is_match = is_mutual & (1 - best < ratio**2 * (1 - similarity.max(1)))
    # SIFT repeats a point for each of its orientations, and duplicates would count as independent inliers.
    pairs = np.unique(np.c_[target.points[is_match], reference.points[nearest[is_match]]], axis=0)
    return Matches(pairs[:, :2], pairs[:, 2:])


def sort_matches_by_distance(matches: Matches, box: Box) -> Matches:
    """Sort `matches` by their distance from the center of `box` in the target."""
    return matches.select_subset(compute_squared_norm(matches.target_points - get_box_center(box)).argsort())


class FeatureMatcher:
    """Matches images, and caches each image's features and matches for its lifetime."""

    def __init__(self) -> None:
        self.feature_cache: WeakKeyDictionary[MaskedImage, dict[int, Features]] = WeakKeyDictionary()
        self.match_cache: WeakKeyDictionary[MaskedImage, WeakKeyDictionary[MaskedImage, Matches]] = WeakKeyDictionary()

    def get_features(self, image: MaskedImage, resolution: int = WORKING_RESOLUTION) -> Features:
        if resolution not in (cache := self.feature_cache.setdefault(image, {})):
            cache[resolution] = detect_sift_features(image, resolution)
        return cache[resolution]

    def match_images(self, target: MaskedImage, reference: MaskedImage) -> Matches:
        """Return the mutual nearest-neighbor SIFT matches that pass Lowe's ratio test, cached for each pair."""
        if reference not in (cache := self.match_cache.setdefault(target, WeakKeyDictionary())):
            cache[reference] = match_features(self.get_features(target), self.get_features(reference))
        return cache[reference]

    def match_at_higher_resolution(self, target: MaskedImage, box: Box, reference: MaskedImage) -> Matches:
        """Match more slowly, for a `reference` that shows `box` of `target` at a very different scale."""
        margin = round(max(compute_geometric_mean_side(box.size), compute_geometric_mean_side(target.size) / 10) / 2)
        target_features = self.get_features(target), detect_sift_features(target, box=box.expand(margin, target.size))
        reference_features = self.get_features(reference, HIGH_WORKING_RESOLUTION)
        return max(
            (match_features(features, reference_features) for features in target_features),
            key=lambda matches: len(matches.target_points),
        )
