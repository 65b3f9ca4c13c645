"""Object expansion (Eshratifar et al., arXiv 2404.10157): how far a painted scene has grown its subject."""

import numpy as np
import torch

from ...core.conversion import to_array
from ...core.geometry import get_size
from ...core.mask_inputs import parse_masks, validate_nonempty_masks
from ...core.progress import track_progress
from ...core.resize import resize_antialiased

MIN_RECALL = 0.1  # of the given subject, for the segmenter to have found it


def measure_expansion(subject_masks: torch.Tensor, result_masks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the fraction of each image that is in `result_masks` and not in `subject_masks`, and those pixels."""
    subject_masks, results = (
        parse_masks(subject_masks, "subject_mask"),
        to_array(parse_masks(result_masks, "result_mask")),
    )
    validate_nonempty_masks(subject_masks, "subject_mask", "Connect Restore Subject's `subject_mask`.")
    subjects, size = to_array(subject_masks), get_size(results[0])
    if not get_size(subjects[0]).has_same_aspect_ratio(size) or len(results) % len(subjects):
        raise ValueError(
            f"`subject_mask` has {len(subjects)} of {get_size(subjects[0])} but `result_mask` has {len(results)} of "
            f"{size}. Segment the same images that the subject's mask came with."
        )
    growth = np.empty(results.shape, np.float32)
    for index, result in enumerate(track_progress(results)):
        subject = resize_antialiased(subjects[index * len(subjects) // len(results)], size, "bilinear") > 0.5
        if np.count_nonzero((result > 0.5) & subject) <= MIN_RECALL * np.count_nonzero(subject):
            raise ValueError(
                f"Mask {index + 1} of `result_mask` misses the subject, so its growth cannot be measured. "
                "Adjust the segmenter until it finds the subject, as 1 on a ground of 0."
            )
        growth[index] = (result > 0.5) & ~subject
    return torch.from_numpy(growth).mean((1, 2)), torch.from_numpy(growth)
