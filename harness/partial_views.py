"""Held-out fill jobs in which each reference shows only part of the masked region."""

from collections.abc import Callable
from typing import Any

import torch

from .calls import concatenate_jobs
from .checkpoints import load_miniature
from .metrics import compute_masked_psnr
from .miniature.examples import make_held_out_partial_views


def build_partial_view_job(
    multi_view: bool, scene_count: int, reference_count: int
) -> tuple[dict[str, Any], Callable[[Any], torch.Tensor]]:
    """Return LeftRefill Sampler's inputs, and a function from its decoded results to each scene's masked PSNR."""
    checkpoint, cases = load_miniature(multi_view), [make_held_out_partial_views(index) for index in range(scene_count)]
    job = concatenate_jobs(
        checkpoint.build_fill_job(target, mask, references[:reference_count]) for target, mask, references in cases
    )
    targets, masks, _ = map(torch.cat, zip(*cases, strict=True))
    return job, lambda results: compute_masked_psnr(results, targets, masks)
