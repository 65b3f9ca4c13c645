"""Whether a reference shows the target's scene, by nearest-neighbor patches. It needs no keypoints."""

import numpy as np
import torch
from torch.nn import functional

from ...core.types import Array, BoolMask

THUMBNAIL_SIZE, PATCH_SIZE = 48, 3
MAX_PATCH_DISTANCE = 4.5 / 255  # RMS
MIN_MATCHED_FRACTION = 0.25  # a reference may show only this much of the region's surroundings


def extract_patches(panel: Array) -> torch.Tensor:
    """Return [N, D] patches of a thumbnail of `panel`, scaled so that Euclidean distance is RMS difference."""
    planes = torch.as_tensor(np.atleast_3d(panel), dtype=torch.float32).movedim(-1, 0)
    patches = functional.unfold(functional.adaptive_avg_pool2d(planes, THUMBNAIL_SIZE), PATCH_SIZE).T
    return patches / patches.shape[1] ** 0.5


def has_matching_patches(reference: Array, target: Array, mask: BoolMask) -> bool:
    """Whether enough patches of `target` outside `mask` have a nearest neighbor in `reference` that is close."""
    distances = torch.cdist(extract_patches(target)[extract_patches(mask).amax(1) == 0], extract_patches(reference))
    return bool((distances.amin(1) < MAX_PATCH_DISTANCE).float().mean() > MIN_MATCHED_FRACTION)
