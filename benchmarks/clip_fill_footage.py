"""Clip Fill on real footage under painted overlays, against per-frame inpainting and dense optical flow."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import torch

from ..harness.calls import call_node
from ..harness.real_footage import FRAME_SIZE, OVERLAYS, OverlaidClip, draw_overlay_masks, fill_with_telea, read_clip
from ..harness.reporting import TableRow
from ..harness.synthetic_video import SyntheticVideo, compute_warping_error_ratio
from ..harness.timing import measure_cpu_time
from ..imaging.core.conversion import to_grayscale, to_uint8
from ..imaging.core.geometry import scale_size
from ..imaging.core.types import Array
from ..nodes.fill.video import ClipFill

TIMED_FRAME_COUNT = 9  # for the flow baseline, whose time does not depend on the content


def measure_flow_seconds(frames: Array) -> float:
    """Return the CPU seconds that DIS flow (medium) takes on whole `frames` in both directions, by extrapolation."""
    pairs = list(pairwise(to_uint8(to_grayscale(frame)) for frame in frames[:TIMED_FRAME_COUNT]))
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    seconds = measure_cpu_time(lambda: [(dis.calc(a, b, np.empty(0)), dis.calc(b, a, np.empty(0))) for a, b in pairs])[
        1
    ]
    return seconds * (len(frames) - 1) / len(pairs)


def measure_case(clip: OverlaidClip) -> dict[str, float]:
    inputs = clip.build_inputs()
    (result, unsure, _), seconds = measure_cpu_time(partial(call_node, ClipFill, **inputs))
    baseline = fill_with_telea(inputs["frames"], inputs["mask"])
    sure_count, wrong_count = clip.count_sure_pixels(result, unsure)
    video = SyntheticVideo(torch.from_numpy(clip.ground_truth), inputs["mask"])
    mean_change, worst_change = compute_warping_error_ratio(result, video)
    return {
        "dB": clip.compute_psnr(result),
        "Telea dB": clip.compute_psnr(baseline),
        "Detail": clip.compute_detail_ratio(result),
        "Telea detail": clip.compute_detail_ratio(baseline),
        "Change": mean_change,
        "Worst step": worst_change,
        "Sure %": 100 * sure_count / int(clip.masks.sum()),
        "Wrong % of sure": 100 * wrong_count / max(sure_count, 1),
        "CPU s": seconds,
        "Flow CPU s": measure_flow_seconds(clip.ground_truth),
    }


def format_mean_row(title: str, cases: list[dict[str, float]]) -> TableRow:
    return {"Case": title} | {name: f"{np.mean([case[name] for case in cases]):.2f}" for name in cases[0]}


def benchmark_real_footage(scale: int = 1) -> Iterator[TableRow]:
    """Fill three overlays on 48 frames of each video in the EASEL_CLIPS directory, but for those named *-mask."""
    if not (directory := os.environ.get("EASEL_CLIPS")):
        yield {"Skipped": "set EASEL_CLIPS to a directory of videos"}
        return
    cases: dict[str, list[dict[str, float]]] = {overlay: [] for overlay in OVERLAYS}
    for path in sorted(path for path in Path(directory).iterdir() if not path.stem.endswith("-mask")):
        frames = read_clip(path, scale_size(FRAME_SIZE, scale))
        for overlay, results in cases.items():
            results.append(measure_case(OverlaidClip(frames, draw_overlay_masks(overlay, len(frames), scale))))
            yield format_mean_row(f"{path.stem}, {overlay}", results[-1:])
    yield from (format_mean_row(f"Mean, {overlay}", results) for overlay, results in cases.items())
    yield format_mean_row("Mean", [case for results in cases.values() for case in results])


def benchmark_real_footage_1080p() -> Iterator[TableRow]:
    """The same at 1920x1080, with overlays of three times the size."""
    return benchmark_real_footage(3)
