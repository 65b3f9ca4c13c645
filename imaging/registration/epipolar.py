"""The epipolar geometry of two views, under which three matches determine the homography of a plane."""

from dataclasses import dataclass

import numpy as np

from ..core.opencv import cv2
from ..core.transforms import to_homogeneous
from ..core.types import Array
from .features import Matches

MIN_INLIERS = 15


@dataclass(frozen=True, eq=False)
class EpipolarGeometry:
    fundamental: Array
    epipole: Array  # homogeneous, in the reference
    inliers: Matches

    def compute_plane_homographies(self, target_points: Array, reference_points: Array) -> Array:
        """Return [N, 3, 3] plane-induced homographies from [N, 3, 2] points (Hartley and Zisserman, result 13.6)."""
        base = np.cross(self.epipole, self.fundamental.T).T
        target, reference = to_homogeneous(target_points), to_homogeneous(reference_points)
        lines = np.cross(reference, self.epipole)
        parallax = -(np.cross(reference, target @ base.T) * lines).sum(-1) / (np.square(lines).sum(-1) + 1e-30)
        return base + self.epipole[:, None] * (np.linalg.pinv(target) @ parallax[..., None]).swapaxes(1, 2)

    def slide_along_epipolar_lines(self, reference_points: Array, distances: Array) -> Array:
        """Move [..., 2] `reference_points` towards the epipole by [...] `distances` in pixels."""
        directions = self.epipole[:2] - reference_points * self.epipole[2]
        return reference_points + directions * (distances / (np.linalg.norm(directions, axis=-1) + 1e-30))[..., None]


def fit_epipolar_geometry(matches: Matches, tolerance: float) -> EpipolarGeometry | None:
    """Fit the fundamental matrix by RANSAC, or return None without `MIN_INLIERS` matches within `tolerance` pixels."""
    if len(matches.target_points) < MIN_INLIERS:
        return None
    try:
        fundamental, inliers = cv2.findFundamentalMat(*matches, cv2.USAC_ACCURATE, tolerance, 0.999, 2000)
    except cv2.error:  # USAC fails an internal assertion on some nearly coplanar matches
        fundamental, inliers = cv2.findFundamentalMat(*matches, cv2.FM_RANSAC, tolerance, 0.999, 2000)
    if fundamental is None or inliers.sum() < MIN_INLIERS:
        return None
    return EpipolarGeometry(
        fundamental, np.linalg.svd(fundamental)[0][:, 2], matches.select_subset(inliers.ravel() > 0)
    )
