"""The reconstruction error of images that went through a VAE."""

import numpy as np
import torch

from .batches import get_batch_item
from .geometry import Box, Size
from .progress import track_progress
from .validation import validate_originals_and_results

MAX_DOWNSCALE_FACTOR = 64
MAX_PSNR_DB = 100.0  # in place of infinity, which JSON cannot carry


def find_encoded_box(originals: torch.Tensor, results: torch.Tensor) -> Box:
    """Validate both batches, and return the center crop of `originals` that VAE Encode kept."""
    size, result_size = map(Size.from_image, validate_originals_and_results(originals, results))
    if not all(0 <= cropped < MAX_DOWNSCALE_FACTOR for cropped in np.subtract(size, result_size)):
        raise ValueError(
            f"`original` is {size} but `result` is {result_size}. Connect the image that went into VAE Encode."
        )
    return Box.from_centered_size(result_size, size)


def compute_reconstruction_error(
    originals: torch.Tensor, results: torch.Tensor, gain: float
) -> tuple[list[float], torch.Tensor]:
    """Return the PSNR of each result in dB, and its absolute difference times `gain`."""
    rows, columns = find_encoded_box(originals, results).slices
    differences, errors = torch.from_numpy(np.empty((*results.shape[:3], 3), np.float32)), torch.empty(len(results))
    for index, difference in enumerate(track_progress(differences)):
        original = get_batch_item(originals, index)[rows, columns, :3]
        torch.sub(results[index, ..., :3].cpu().float(), original.cpu(), out=difference).abs_()
        # Row by row, since squaring a whole image would double its memory.
        errors[index] = torch.linalg.vector_norm(difference, dim=(1, 2)).square().sum() / difference.numel()
        difference.mul_(gain).clamp_(max=1)
    return (-10 * errors.log10()).clamp(max=MAX_PSNR_DB).tolist(), differences
