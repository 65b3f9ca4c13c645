"""Sampling one mosaic canvas per target instead of one canvas per reference."""

from dataclasses import replace

from ...imaging.pipelines.canvas.mosaic import build_mosaic_canvases, can_build_mosaic
from .job import RefillJob
from .multi_reference import count_cross_attending_views
from .reference_latents import should_use_reference_latents


def merge_references_into_mosaic(job: RefillJob) -> RefillJob:
    """Return `job` with each target's references merged into one left panel, or unchanged if they cannot be.

    Per-view tokens, reference latents and ControlNet hints all require separate references.
    """
    layout = job.layout
    if (
        not can_build_mosaic(layout)
        or count_cross_attending_views(job.positive, layout) > 1
        or should_use_reference_latents(job.model, job.positive, job.show)
        or any("control" in extras for _, extras in (*job.positive, *job.negative))
    ):
        return job
    layout.validate_shape("canvas", tuple(job.canvas.shape[:-1]))
    mosaic_canvases, mosaic_layout = build_mosaic_canvases(job.canvas, layout)
    return replace(job, canvas=mosaic_canvases, mask=job.mask[:: layout.view_count], layout=mosaic_layout)
