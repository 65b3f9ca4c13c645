"""Distinguishing a strong edit of an image from an unrelated image."""

from ..core.arrays import compute_squared_norm
from ..core.filters import MIN_CONTRAST, gaussian_blur
from ..core.types import BoolMask
from .aligned_pair import AlignedPair
from .similarity import MIN_ORIENTATION_CORRELATION, compute_orientation_correlation

MIN_EVIDENCE_FRACTION = 0.25  # of the overlap, outside the ignored pixels
MIN_SHARED_BACKDROP_FRACTION = 0.3  # of the compared pixels


def is_same_scene(pair: AlignedPair, ignored_mask: BoolMask | None = None) -> bool:
    """Whether `pair` shares detail, composition or a backdrop outside `ignored_mask`, or has too little to compare."""
    mask = pair.overlap_mask if ignored_mask is None else pair.overlap_mask & ~ignored_mask
    if pair.registration.is_matched or mask.sum() <= MIN_EVIDENCE_FRACTION * pair.overlap_mask.sum():
        return True
    original, result = pair.original, pair.remove_color_drift(pair.result, mask, max(mask.shape))
    return bool(
        compute_orientation_correlation(original, result, mask) > MIN_ORIENTATION_CORRELATION
        or (compute_squared_norm(gaussian_blur(original - result, 1))[mask] < 3 * (1.5 * MIN_CONTRAST) ** 2).mean()
        > MIN_SHARED_BACKDROP_FRACTION
        or max(image[mask].std(0).max() for image in (original, result)) < MIN_CONTRAST
    )
