"""One canvas with a mosaic of four rectified references, against one canvas per reference."""

import copy
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch

from ..harness.calls import Checkpoint, run_fill
from ..harness.checkpoints import load_miniature
from ..harness.metrics import compute_masked_psnr, format_mean_with_interval
from ..harness.miniature.examples import render_partial_reference, sample_multi_object_view
from ..harness.miniature.render import PANEL_SIZE, generate_camera_rays, render_scene
from ..harness.miniature.scenes import FIRST_HELD_OUT_SEED, Camera, sample_nearby_camera
from ..harness.reporting import TableRow
from ..imaging.core.compositing import NEUTRAL_GRAY
from ..imaging.core.geometry import Size
from ..imaging.core.masked_image import MaskedImage, warp_masked_image
from ..imaging.core.transforms import create_pixel_grid
from ..imaging.core.types import Array
from ..imaging.pipelines.canvas.layout import Layout
from ..imaging.pipelines.canvas.mosaic import build_mosaic_canvases
from .fill_quality import SHORT_STEP_COUNT

PANEL_SHAPE = Size(PANEL_SIZE, PANEL_SIZE)


def compute_floor_homography(camera: Camera) -> Array:
    """Return the homography from `camera`'s pixel coordinates to the floor plane."""
    eye, rays = generate_camera_rays(camera, *PANEL_SHAPE)
    return cv2.findHomography(create_pixel_grid(PANEL_SHAPE).reshape(-1, 2), (eye - eye[2] / rays[2] * rays)[:2].T)[0]


def build_rectified_job(checkpoint: Checkpoint, index: int, full_references: bool) -> dict[str, Any]:
    """Return scene `index` with references warped by the true homography: the images have too few features to match."""
    rng, warped_references = random.Random(f"views {FIRST_HELD_OUT_SEED + index}"), []
    scene, camera, target, _, mask = sample_multi_object_view(rng)
    for _ in range(4):
        direction = rng.uniform(0, math.tau)
        reference_camera = sample_nearby_camera(copy.copy(rng), camera)
        partial_reference = render_partial_reference(rng, scene, camera, direction)
        reference = render_scene(scene, reference_camera)[0] if full_references else partial_reference
        homography = np.linalg.inv(compute_floor_homography(reference_camera)) @ compute_floor_homography(camera)
        warped_references.append(
            warp_masked_image(
                MaskedImage(reference.numpy(), (reference == NEUTRAL_GRAY).all(-1).numpy()), homography, PANEL_SHAPE
            )
        )
    panels = np.stack(
        [np.where(valid_mask[..., None], rgb, NEUTRAL_GRAY) for rgb, valid_mask in warped_references]
    ).clip(0, 1)
    job = checkpoint.build_fill_job(target[None], mask[None], torch.from_numpy(panels))
    for view, warped in zip(job["layout"].targets[0].views, warped_references, strict=True):
        vars(view)["warped"] = warped  # fills the cached property
    return job | {"layout": Layout((replace(job["layout"].targets[0], is_view_used=(True,) * 4),))}


def convert_to_mosaic_job(job: dict[str, Any]) -> dict[str, Any]:
    canvas, layout = build_mosaic_canvases(job["canvas"], job["layout"])
    return job | {"canvas": canvas, "mask": job["mask"][:1], "layout": layout}


def measure_fill_psnr(job: dict[str, Any], seed: int) -> float:
    (target,) = job["layout"].targets
    mask = torch.zeros(1, *PANEL_SHAPE)
    mask[0][target.region.box.slices] = torch.from_numpy(target.region.input_mask)
    result = run_fill(job, steps=SHORT_STEP_COUNT, seed=seed)
    return float(compute_masked_psnr(result, torch.from_numpy(target.image)[None], mask))


def evaluate_reference_mosaics() -> Iterator[TableRow]:
    """Measure masked PSNR on the single-reference miniature, at 20 steps."""
    checkpoint = load_miniature()
    for name, full_references, scene_count in (("Each shows under half", False, 16), ("Each shows it all", True, 32)):
        jobs = [build_rectified_job(checkpoint, index, full_references) for index in range(scene_count)]
        separate_psnr, mosaic_psnr = torch.tensor(
            [
                (measure_fill_psnr(job, seed), measure_fill_psnr(convert_to_mosaic_job(job), seed))
                for seed, job in enumerate(jobs)
            ]
        ).T
        metrics = {"Four canvases": separate_psnr, "One mosaic": mosaic_psnr, "Gain": mosaic_psnr - separate_psnr}
        yield {
            "References": name,
            "Scenes": scene_count,
            **{key: format_mean_with_interval(psnr) for key, psnr in metrics.items()},
        }
