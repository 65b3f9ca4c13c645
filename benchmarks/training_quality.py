"""The quality of tokens and novel views from Train LeftRefill, on the miniature's held-out scenes."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..harness.checkpoints import load_miniature
from ..harness.images import save_contact_sheet
from ..harness.metrics import compute_psnr, format_mean_with_interval
from ..harness.miniature.scenes import FIRST_HELD_OUT_SEED
from ..harness.miniature.turntables import render_turntable_view, render_turntable_views, sample_pose
from ..harness.reporting import TableRow
from ..harness.token_training import (
    compute_cutout_psnr,
    generate_novel_views,
    load_turntable_checkpoint,
    redirect_comfyui_directories,
    train_tokens,
    write_cutout_pairs,
)
from ..samplers.leftrefill.poses import generate_orbit

POSE_OBJECT_COUNT, ORBIT_COUNT, PAIR_COUNT = 64, 24, 32
STEP_COUNT = 20


def tabulate_scores(scores: dict[str, torch.Tensor], heading: str) -> Iterator[TableRow]:
    """Yield a row per entry of `scores`, with its paired difference from the first."""
    baseline = next(iter(scores.values()))
    for name, values in scores.items():
        change = "" if values is baseline else format_mean_with_interval(values - baseline)
        yield {heading: name, "dB": format_mean_with_interval(values), "Change": change}


def evaluate_left_to_right_training() -> Iterator[TableRow]:
    """Train tokens only to isolate a scene's subject on white: 200 steps at batch size 4, on 128 scenes."""
    base_checkpoint, task = load_miniature(), {"task": "left to right"}
    with tempfile.TemporaryDirectory() as base_directory, redirect_comfyui_directories(Path(base_directory)):
        write_cutout_pairs(Path(base_directory) / "input" / "pairs", 128)
        neutral = train_tokens(base_checkpoint, "pairs", task, steps=1, batch=1, learning_rate=1e-7)
        trained = train_tokens(base_checkpoint, "pairs", task, steps=200, batch=4, learning_rate=0.05)
    variants = {
        "The neutral start": (neutral, 0),
        "The miniature's fill tokens": (base_checkpoint, 0),
        "Trained": (trained, 0),
        "Trained, shown another scene": (trained, 1),
        "The text `on white`": (replace(base_checkpoint, tokens="none", text="on white"), 0),
    }
    scores = {
        name: compute_cutout_psnr(checkpoint, PAIR_COUNT, shift, steps=STEP_COUNT)
        for name, (checkpoint, shift) in variants.items()
    }
    yield from tabulate_scores(scores, "Prompt")


def evaluate_pose_conditioning() -> Iterator[TableRow]:
    """Generate one novel view of each object, from references at random poses."""
    checkpoint, ground_truths = load_turntable_checkpoint(load_miniature()), []
    results: dict[str, list[torch.Tensor]] = {}
    for index in range(POSE_OBJECT_COUNT):
        _, (pose, *reference_poses), images = render_turntable_views(FIRST_HELD_OUT_SEED + index, 5)
        nearest_index = min(range(4), key=lambda view: pose.compute_angular_distance(reference_poses[view]))
        variants: dict[str, Any] = {
            "One reference": ([0], pose, {}),
            "A random wrong pose": ([0], sample_pose(random.Random(index)), {}),
            "The opposite side's pose": ([0], pose._replace(azimuth=pose.azimuth + 180), {}),
            "Two references": ([0, 1], pose, {}),
            "Four references": ([0, 1, 2, 3], pose, {}),
            "Only the nearest of the four": ([nearest_index], pose, {}),
            "One, with the adaptive mask": ([0], pose, {"adaptive_mask": True}),
        }
        for name, (reference_indices, target_pose, settings) in variants.items():
            views = images[1:][reference_indices], [reference_poses[view] for view in reference_indices], [target_pose]
            results.setdefault(name, []).append(
                generate_novel_views(checkpoint, *views, steps=STEP_COUNT, seed=index, **settings)[0]
            )
        results.setdefault("A copy of the reference", []).append(images[1])
        ground_truths.append(images[0])
    columns = {
        "Reference": results["A copy of the reference"],
        "Truth": ground_truths,
        "Right pose": results["One reference"],
    }
    columns |= {"Wrong pose": results["A random wrong pose"], "Four references": results["Four references"]}
    save_contact_sheet(
        "novel-views", {name: column[:4] for name, column in columns.items()}, "The miniature, at 64 px."
    )
    yield from tabulate_scores(
        {name: compute_psnr(torch.stack(views), torch.stack(ground_truths)) for name, views in results.items()}, "Run"
    )


def evaluate_turntable_modes() -> Iterator[TableRow]:
    """Generate an 8-view orbit of each object from one view. Consistency is the PSNR of adjacent views' differences."""
    checkpoint, scores = load_turntable_checkpoint(load_miniature()), []
    modes = "from references", "autoregressive"
    for index in range(ORBIT_COUNT):
        scene, (start_pose,), reference = render_turntable_views(FIRST_HELD_OUT_SEED + index, 1)
        poses = [
            start_pose._replace(azimuth=start_pose.azimuth + offset.azimuth) for offset in generate_orbit(8, 360, 0, 0)
        ]
        ground_truths = torch.stack([render_turntable_view(scene, pose) for pose in poses])
        results = [
            generate_novel_views(checkpoint, reference, [start_pose], poses, mode=mode, steps=STEP_COUNT, seed=index)
            for mode in modes
        ]
        scores.append(
            [
                [
                    compute_psnr(views, ground_truths).mean(),
                    compute_psnr(views.diff(dim=0), ground_truths.diff(dim=0)).mean(),
                ]
                for views in results
            ]
        )
    independent, autoregressive = torch.tensor(scores).permute(1, 2, 0)
    for name, (accuracy, consistency) in zip(
        (*modes, "Difference"), (independent, autoregressive, autoregressive - independent), strict=True
    ):
        yield {
            "Mode": name,
            "To the truth, dB": format_mean_with_interval(accuracy),
            "Consistency": format_mean_with_interval(consistency),
        }
