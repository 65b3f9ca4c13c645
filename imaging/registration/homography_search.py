"""A seeded random search for the one or two scene planes that best explain the context of a region."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.conversion import to_grayscale, to_uint8
from ..core.filters import apply_normalized_convolution, gaussian_blur
from ..core.geometry import Box, scale_size
from ..core.masked_image import MaskedImage, crop_masked_image
from ..core.opencv import cv2
from ..core.transforms import (
    create_pixel_grid,
    get_box_center,
    get_crop_to_image_matrix,
    to_homogeneous,
    transform_points,
)
from ..core.types import Array, BoolMask
from ..core.warp import sample_bilinear
from ..photometric.color_transform import apply_color_transform, fit_color_transform
from .context_window import ContextWindow, extract_context_window
from .epipolar import EpipolarGeometry, fit_epipolar_geometry
from .features import Matches, sort_matches_by_distance
from .homography import compute_local_scales, find_inliers, fit_local_homographies, is_plausible_homography
from .periodicity import correct_period

WORKING_RESOLUTION = 64
RELATIVE_INLIER_THRESHOLD = 0.003  # of the reference's longer side
TRIPLE_COUNT = 200
PERTURBATION_COUNT = 90
GENERATION_COUNT = 3
MIN_RELATIVE_COST_REDUCTION = 0.06  # the fraction of the cost that a second plane must remove
MIN_ABSOLUTE_COST_REDUCTION = 0.3  # the 8-bit levels that it must remove in addition
MAX_PIXEL_COST = 40  # 8-bit levels; truncation keeps pixels that no plane explains from deciding
CHANNEL_WEIGHTS = np.array([[0.2, 0.2, 0.2, 1.5]])


def compute_dense_descriptor(rgb: Array, valid_mask: BoolMask) -> Array:
    """Return [H, W, 4] uint8: `rgb`, and its normalized local contrast, which is 0 outside `valid_mask`."""
    gray = to_grayscale(rgb)
    detail = gray - apply_normalized_convolution(gray, valid_mask, 2)
    detail = detail / np.sqrt(1 + gaussian_blur(detail**2 * valid_mask, 2) / 0.05**2)
    return to_uint8(np.dstack([rgb, (0.5 + detail) * valid_mask]))


class HomographyScorer:
    """Compares `window` with the crop of `reference` to which initial `homographies` map it, at one scale and color."""

    def __init__(self, window: ContextWindow, reference: MaskedImage, homographies: Array) -> None:
        scale = np.median(compute_local_scales(homographies, window.box))
        self.pixel_size = float(scale * window.box.size.height / window.size.height)  # in reference pixels
        center = np.median([transform_points(homography, get_box_center(window.box)) for homography in homographies], 0)
        x, y = center.clip(0, reference.size[::-1]).astype(int).tolist()
        box = Box(y, x, y, x).expand(math.ceil(1.5 * self.pixel_size * max(window.size)), reference.size)
        size = scale_size(box.size, min(1.2 / self.pixel_size, 1))
        rgb, valid_mask = crop_masked_image(reference, box, size)
        self.window, self.reference_to_crop = window, np.linalg.inv(get_crop_to_image_matrix(box, size))
        self.boundary_weight = window.boundary_weight[::2, ::2].ravel()
        self.target_descriptor = compute_dense_descriptor(window.rgb, window.valid_mask)
        self.reference_descriptor = compute_dense_descriptor(rgb, valid_mask)

        best = homographies[(self.compute_costs(homographies) @ self.boundary_weight).argmin()]
        points = transform_points(
            self.reference_to_crop @ best @ window.window_to_image, create_pixel_grid(window.size)
        )
        overlap = window.valid_mask * sample_bilinear(valid_mask, points)
        color_transform = fit_color_transform(sample_bilinear(rgb, points), window.rgb, overlap)
        self.reference_descriptor = compute_dense_descriptor(apply_color_transform(rgb, color_transform), valid_mask)

    def compute_costs(self, homographies: Array) -> Array:
        """Return [N, pixels] truncated absolute differences over 5x5 patches, at the pixels of `boundary_weight`."""
        count, (height, width) = len(homographies), self.window.size
        warped, flags = np.empty((count, height, width, 4), np.uint8), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        for matrix, out in zip(
            self.reference_to_crop @ homographies @ self.window.window_to_image, warped, strict=True
        ):
            cv2.warpPerspective(self.reference_descriptor, matrix, (width, height), out, flags)
        difference = cv2.absdiff(warped.reshape(-1, width, 4), np.tile(self.target_descriptor, (count, 1, 1)))
        costs = cv2.transform(difference, CHANNEL_WEIGHTS).reshape(-1, height, width)
        costs = np.minimum(costs, self.window.valid_mask * np.uint8(MAX_PIXEL_COST))
        return cv2.blur(costs.reshape(-1, width), (5, 5)).reshape(costs.shape)[:, ::2, ::2].reshape(count, -1)


def sample_plane_homographies(epipolar: EpipolarGeometry, box: Box, rng: np.random.Generator) -> Array:
    """Return the homographies of the planes through random triples of the inliers nearest `box`."""
    target_points, reference_points = sort_matches_by_distance(epipolar.inliers, box)
    neighbor_counts = np.minimum(rng.choice([10, 25, 60, 150], (TRIPLE_COUNT, 1)), len(target_points))
    triples = rng.integers(neighbor_counts, size=(TRIPLE_COUNT, 3))
    return epipolar.compute_plane_homographies(target_points[triples], reference_points[triples])


def perturb_homographies(
    homographies: Array, epipolar: EpipolarGeometry, window: ContextWindow, radius: float, rng: np.random.Generator
) -> Array:
    """Return variants in which three boundary points move along their epipolar lines by up to about `radius` pixels."""
    weights = window.boundary_weight.ravel().astype(np.float64)
    indices = rng.choice(len(weights), (PERTURBATION_COUNT, 3), p=weights / weights.sum())
    points = transform_points(window.window_to_image, create_pixel_grid(window.size).reshape(-1, 2)[indices])
    projected = to_homogeneous(points) @ rng.choice(homographies, PERTURBATION_COUNT).swapaxes(1, 2)
    distances = rng.normal(size=indices.shape) * (rng.random(indices.shape) < 0.6)
    distances *= radius * np.exp(rng.uniform(-3, 0, (PERTURBATION_COUNT, 1)))
    return epipolar.compute_plane_homographies(
        points, epipolar.slide_along_epipolar_lines(projected[..., :2] / projected[..., 2:], distances)
    )


def search_homographies(target: MaskedImage, box: Box, reference: MaskedImage, matches: Matches) -> list[Array]:
    """Return up to two homographies from `target` to `reference` around `box`, best first, or none without a match.

    A plain or oblique surface has few `matches`, so they only initialize a search that minimizes a photometric cost.
    """
    tolerance = RELATIVE_INLIER_THRESHOLD * max(reference.size)
    candidates = np.array(fit_local_homographies(matches, box, tolerance))
    window = extract_context_window(target, box, WORKING_RESOLUTION)
    if len(candidates) == 0 or not window.boundary_weight.any():
        return []
    dominant_index = np.argmax([find_inliers(homography, matches, tolerance).sum() for homography in candidates])
    dominant = candidates[dominant_index]
    if (corrected := correct_period(target, reference, dominant)) is not None:
        return [corrected]
    # If the window lies outside the reference, a search could only find a false match.
    points = transform_points(dominant @ window.window_to_image, create_pixel_grid(window.size))
    if not ((points >= 0) & (points < reference.size[::-1])).all(-1).any():
        return [dominant]
    scorer, rng = HomographyScorer(window, reference, candidates), np.random.default_rng(0)
    costs, fitted_count = scorer.compute_costs(candidates), len(candidates)
    mean_weight = scorer.boundary_weight / (scorer.boundary_weight.sum() + 1e-9)

    def add_candidates(proposals: Array) -> None:
        nonlocal candidates, costs
        if len(proposals := proposals[is_plausible_homography(proposals, box)]):
            candidates, costs = np.r_[candidates, proposals], np.r_[costs, scorer.compute_costs(proposals)]

    def sum_costs(chosen: Sequence[int]) -> Array:
        """Return each candidate's mean cost when any pixel may use one of the `chosen` candidates instead."""
        pixel_costs = np.minimum(costs, costs[list(chosen)].min(0)) if chosen else costs
        mean_costs: Array = np.einsum("np,p->n", pixel_costs, mean_weight)  # `@` would wake the BLAS threads
        return mean_costs

    def find_best_candidate(chosen: Sequence[int]) -> int:
        for generation in range(GENERATION_COUNT):
            if epipolar:
                parents = candidates[sum_costs(chosen).argsort()[: max(6 >> generation, 1)]]
                add_candidates(
                    perturb_homographies(parents, epipolar, window, scorer.pixel_size * 10 / 2**generation, rng)
                )
        return int(sum_costs(chosen).argmin())

    def is_clearly_lower(cost: float, other_cost: float) -> bool:
        return cost < (1 - MIN_RELATIVE_COST_REDUCTION) * other_cost - MIN_ABSOLUTE_COST_REDUCTION

    if epipolar := fit_epipolar_geometry(matches, tolerance / 2):
        add_candidates(sample_plane_homographies(epipolar, box, rng))
    single = find_best_candidate([])
    # The best single plane often slants between two true ones, so it need not be one of the best pair.
    first = min(
        (single, find_best_candidate([single]), *range(fitted_count)), key=lambda index: sum_costs([index]).min()
    )
    chosen, single_cost = [first, int(sum_costs([first]).argmin())], sum_costs([]).min()
    if not is_clearly_lower(sum_costs([first]).min(), single_cost):
        # A repeated structure fits as well one period away, so a distant plane must be clearly better than the scene's.
        center = np.array([get_box_center(box)])
        offset = transform_points(candidates[single], center) - transform_points(dominant, center)
        is_near = np.linalg.norm(offset) < tolerance
        return [
            candidates[single] if is_near or is_clearly_lower(single_cost, sum_costs([])[dominant_index]) else dominant
        ]
    return [candidates[index] for index in sorted(chosen, key=sum_costs([]).item)]
