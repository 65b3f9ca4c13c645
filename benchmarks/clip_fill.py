"""Clip Fill on synthetic videos with ground truth, against homography registration with a temporal median."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import skimage.data
import torch

from ..harness.calls import call_node
from ..harness.median_fill import fill_with_temporal_median
from ..harness.reporting import TableRow
from ..harness.synthetic_video import (
    SyntheticVideo,
    build_street_scene,
    compute_warping_error_ratio,
    load_motorcycle_scene,
    make_logo_mask,
    make_moving_masks,
    render_handheld_video,
)
from ..harness.timing import measure_cpu_time
from ..imaging.core.geometry import Size
from ..nodes.fill.video import ClipFill

FRAME_SIZE, FRAME_COUNT = Size(360, 640), 60


def render_pan(name: str, seed: int, size: Size = FRAME_SIZE) -> torch.Tensor:
    return render_handheld_video(getattr(skimage.data, name)(), size, FRAME_COUNT, seed=seed)


def render_stereo_parallax() -> torch.Tensor:
    image, scene = load_motorcycle_scene()
    return render_handheld_video(image, FRAME_SIZE, FRAME_COUNT, scene, pan=-1, seed=13)


def render_pillar_parallax() -> torch.Tensor:
    image = skimage.data.immunohistochemistry()[:320]
    return render_handheld_video(image, FRAME_SIZE, FRAME_COUNT, build_street_scene(image), seed=14)


# Held out from tuning, which used the motorcycle scene with another camera path and other masks.
VIDEO_FACTORIES: dict[str, Callable[[], SyntheticVideo]] = {
    "Pan, walker": lambda: SyntheticVideo(
        render_pan("astronaut", 11), make_moving_masks(FRAME_SIZE, FRAME_COUNT, 0.25, 0.75)
    ),
    "Pan, logo": lambda: SyntheticVideo(render_pan("chelsea", 12), make_logo_mask(FRAME_SIZE)),
    "Parallax of a stereo pair, walker": lambda: SyntheticVideo(
        render_stereo_parallax(), make_moving_masks(FRAME_SIZE, FRAME_COUNT, 0.8, 0.3)
    ),
    "Parallax of pillars, logo": lambda: SyntheticVideo(render_pillar_parallax(), make_logo_mask(FRAME_SIZE)),
}
FILL_METHODS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "Median of 31": fill_with_temporal_median,
    "Median of 16": partial(fill_with_temporal_median, stride=4),
    "Median of 17 near": partial(fill_with_temporal_median, radius=16),
    "Clip Fill": lambda frames, mask: call_node(ClipFill, frames=frames, mask=mask)[0],
}


def benchmark_clip_fill() -> Iterator[TableRow]:
    """Fill 60 handheld frames of 640x360 and score inside the mask. Times are the fastest of three rounds."""
    for title, make_video in VIDEO_FACTORIES.items():
        video, rows, seconds = make_video(), {}, dict.fromkeys(FILL_METHODS, float("inf"))
        for name, fill_video in [*FILL_METHODS.items()] * 3:
            result, cpu_seconds = measure_cpu_time(partial(fill_video, video.frames, video.mask))
            seconds[name] = min(seconds[name], cpu_seconds)
            if name not in rows:
                psnr, (mean_error_ratio, max_error_ratio) = (
                    video.compute_frame_psnr(result),
                    compute_warping_error_ratio(result, video),
                )
                rows[name] = {
                    "Mean dB": f"{psnr.mean():.1f}",
                    "Worst frame": f"{psnr.min():.1f}",
                    "Change, of the truth's": f"{mean_error_ratio:.2f}x",
                    "Worst step": f"{max_error_ratio:.2f}x",
                }
            del result
        for name, row in rows.items():
            timing = {
                "CPU ms a frame": f"{1000 * seconds[name] / FRAME_COUNT:.1f}",
                "Speed": f"{seconds['Median of 31'] / seconds[name]:.2f}x",
            }
            yield {"Clip": title, "Fill": name, **row, **timing}


def benchmark_clip_fill_scaling() -> Iterator[TableRow]:
    """Fill a 320x180 pan, looped back and forth. Memory is NumPy's and OpenCV's arrays, less the two outputs."""
    size = Size(180, 320)
    video = SyntheticVideo(render_pan("astronaut", 11, size), make_moving_masks(size, FRAME_COUNT, 0.25, 0.75))
    for frame_count in (FRAME_COUNT, 4 * FRAME_COUNT, 10 * FRAME_COUNT):
        frame_indices = FRAME_COUNT - 1 - (torch.arange(frame_count) % (2 * FRAME_COUNT - 2) - (FRAME_COUNT - 1)).abs()
        frames, mask = video.frames[frame_indices], video.mask[frame_indices]
        fill_video = partial(call_node, ClipFill, frames=frames, mask=mask)
        seconds = measure_cpu_time(fill_video)[1]
        tracemalloc.start()
        fill_video()
        peak_bytes = tracemalloc.get_traced_memory()[1] - frames.nbytes - mask.nbytes
        tracemalloc.stop()
        yield {
            "Frames": frame_count,
            "CPU ms a frame": f"{1000 * seconds / frame_count:.1f}",
            "Frames, MB": round(frames.nbytes / 1e6),
            "Working MB": f"{peak_bytes / 1e6:.1f}",
        }
