"""Choosing the source of each pixel of a hole among the candidates."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ..core.graph_cut import FORBIDDEN_COST, choose_layers
from ..core.morphology import dilate_mask
from ..core.opencv import cv2
from ..core.types import Array, BoolMask
from ..photometric.gradient_domain import solve_seam_offsets
from .search_window import RGB_TO_FEATURES, SearchWindow

ERROR_DECAY = 0.075  # hole sides over which a candidate's error on the context loses its effect
ERROR_FLOOR = 0.003
IGNORED_OFFSET_FRACTION = 0.7  # of a smooth color difference, which the seam offsets remove
CONTEXT_ERROR_WEIGHT = 18.0  # against the cost of a seam that is one hole side long
CONSENSUS_WEIGHT = 9.0
CONSENSUS_EXPONENT = 6
MAX_LAYER_COUNT = 18
MIN_LAYER_COUNT = 2
SEAM_BAND = 1  # working pixels around the hole in which the outer seam may lie


class Labeling(NamedTuple):
    """Both maps cover the context box."""

    transforms: Array  # [L, 3, 3], from the context box to the window; the first is the image itself
    labels: Array  # indices into `transforms`; 0 also where no candidate is valid
    offsets: Array  # [H, W, 3], to add to the sources' colors


def warp_planes(window: SearchWindow, transforms: Array, planes: Array) -> Array:
    """Return the window's [C, H, W] `planes` as [C, N, h, w] over the context box, and 0 beyond the window."""
    size, flags = window.context_box.size, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = np.zeros((len(planes), len(transforms), *size), np.float32)
    for plane, outputs in zip(planes, warped, strict=True):
        for transform, output in zip(transforms, outputs, strict=True):
            cv2.warpAffine(plane, transform[:2], size[::-1], output, flags)
    return warped


def apply_exponential_filter(maps: Array, decay: float) -> Array:
    """Convolve [..., H, W] `maps` with a multiple of exp(-(|x| + |y|) / `decay`), with zero padding.

    The kernel's inverse is tridiagonal, and its LDL factors are known. A product with the dense kernel would make
    hundreds of small threaded BLAS calls, each of which waits for a time slice on a busy CPU.
    """
    ratio = math.exp(-1 / decay)
    for _ in range(2):
        if (length := maps.shape[-1]) > 1:
            diagonal, subdiagonal = np.r_[np.ones(length - 1), 1 - ratio**2], np.full(length - 1, -ratio)
            solved = lapack.spttrs(diagonal, subdiagonal, maps.reshape(-1, length).T)[0]
            maps = solved.T.reshape(maps.shape)
        maps = maps.swapaxes(-1, -2)
    return maps


def spread_values(maps: Array, weight: Array, decay: float) -> Array:
    """Return local means of [..., H, W] `maps` under `weight`, by an exponential kernel, which spans a hole."""
    return apply_exponential_filter(maps * weight, decay) / (apply_exponential_filter(weight, decay) + 1e-20)


def compute_data_costs(window: SearchWindow, features: Array, validity: BoolMask) -> Array:
    """Return [N, H, W] costs for candidates' [C, N, H, W] `features`.

    A candidate pays for its error on the nearby context, and for its distance from the weighted mean of all. The
    latter keeps out an object that only one source has, which no seam or context would reveal.
    """
    decay, weight = ERROR_DECAY * window.hole_side, window.context_weight * validity
    difference = window.context_features[:, None] - features
    offset = np.zeros_like(features)
    offset[:3] = IGNORED_OFFSET_FRACTION * spread_values(difference[:3], weight, 2 * decay)
    error = np.sqrt(np.square(difference - offset).sum(0))
    mean_error = (error * weight).sum() / (weight.sum() + 1e-9)
    error = spread_values(np.where(validity, error, 1.5 * mean_error), window.context_weight, decay) + ERROR_FLOOR
    votes, corrected = (error.min(0) / error) ** CONSENSUS_EXPONENT * validity, features + offset
    consensus = (corrected * votes).sum(1, keepdims=True) / (votes.sum(0) + 1e-20)
    deviation = np.sqrt(np.square(corrected - consensus).sum(0))
    return (CONTEXT_ERROR_WEIGHT * error + CONSENSUS_WEIGHT * deviation) / window.hole_side


def select_candidates(costs: Array, count: int) -> list[int]:
    """Greedily choose up to `count` rows of [N, pixels] `costs`, to minimize the sum of their column minima."""
    indices = [int(costs.sum(1).argmin())]
    lowest = costs[indices[0]]
    while len(indices) < count and (gains := np.maximum(lowest - costs, 0).sum(1)).any():
        indices.append(int(gains.argmax()))
        lowest = np.minimum(lowest, costs[indices[-1]])
    return indices


def label_hole(window: SearchWindow, transforms: Array, effort: float) -> Labeling:
    """Choose among [N, 3, 3] `transforms` by graph cuts. `effort`, from 0 to 1, scales the number that take part."""
    hole_mask, known_mask, box = window.hole_mask, window.known_mask, window.context_box
    features = warp_planes(window, transforms, window.features)
    validity = warp_planes(window, transforms, window.valid_mask[None].astype(np.float32))[0] > 0.99
    costs = compute_data_costs(window, features, validity)
    smooth_costs = np.where(validity, spread_values(costs, hole_mask * validity, 2), 10 * costs.max())
    indices = select_candidates(smooth_costs[:, hole_mask], max(round(effort * MAX_LAYER_COUNT), MIN_LAYER_COUNT))

    covered_mask = hole_mask & validity[indices].any(0)
    free_mask = covered_mask | (dilate_mask(hole_mask, SEAM_BAND) & known_mask)
    graph_mask = covered_mask | (dilate_mask(hole_mask, SEAM_BAND + 1) & known_mask)
    candidate_costs = np.where(validity[indices] & free_mask, costs[indices] * hole_mask + 1e-3, FORBIDDEN_COST)
    costs = np.concatenate([np.where(known_mask, 0, FORBIDDEN_COST)[None], candidate_costs])
    layers = np.concatenate([window.context_features[:, None], features[:, indices]], 1)
    labels = choose_layers(np.moveaxis(layers, 0, -1), costs, graph_mask)

    transforms = np.concatenate([[[[1, 0, box.left], [0, 1, box.top], [0, 0, 1]]], transforms[indices]])
    colors = np.moveaxis(layers[:3], 0, -1) @ np.linalg.inv(RGB_TO_FEATURES).T
    return Labeling(transforms, labels, solve_seam_offsets(colors, labels, graph_mask))
