"""Aligned Fill against an OpenCV baseline on real photos, and its scaling with image size and hole count."""

import tracemalloc
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ..harness.calls import call_node
from ..harness.fill_evaluation import PAIRS_DIRECTORY, fill_with_opencv, read_cases, score_fill
from ..harness.metrics import compute_masked_psnr
from ..harness.reporting import TableRow
from ..harness.timing import measure_cpu_time, measure_task
from ..imaging.core.geometry import Size
from ..nodes.fill.aligned import AlignedFill
from ..nodes.fill.inputs import EXTRA_REFERENCE_INPUTS
from .perceptual_distance import compute_perceptual_distance
from .synthetic_inputs import build_enlarged_pair

METRIC_FORMATS = {
    "PSNR in the hole, dB": ".2f",
    "SSIM": ".3f",
    "Perceptual distance": ".3f",
    "Detail, as a share of the truth's": ".0%",
    "Share called sure": ".0%",
    "PSNR there, dB": ".2f",
    "Gain from further references, dB": ".2f",
    "Change in distance from them": "+.3f",
    "CPU seconds": ".2f",
    "Wall seconds": ".2f",
}
HARD_CASES_TABLE = Path(__file__).with_name("hard-cases.csv")


def benchmark_aligned_fill(table: Path | None = None) -> Iterator[TableRow]:
    """Average each metric over the cases in the EASEL_PAIRS directory, using the first reference only."""
    if not PAIRS_DIRECTORY:
        yield {"Skipped": "set EASEL_PAIRS to a directory of photos with a cases.csv"}
        return
    psnr, ssim, distance, detail, confident_fraction, confident_psnr, gain, change, *times = METRIC_FORMATS
    baseline_metrics: dict[str, list[float]] = defaultdict(list)
    easel_metrics: dict[str, list[float]] = defaultdict(list)
    for case in read_cases(Path(PAIRS_DIRECTORY), table):
        target, (reference, *extra_references) = case.target, case.references
        run_node = partial(call_node, AlignedFill, target=target, mask=case.mask, reference=reference)
        baseline, easel = measure_task(partial(fill_with_opencv, target, case.mask, reference)), measure_task(run_node)
        image, low_confidence_mask, _ = easel.result
        for metrics, result, run in ((baseline_metrics, baseline.result, baseline), (easel_metrics, image, easel)):
            values = *score_fill(result, case.ground_truth, case.mask), run.cpu_seconds, run.seconds
            for name, value in zip((psnr, ssim, detail, *times), values, strict=True):
                metrics[name].append(value)
            metrics[distance].append(compute_perceptual_distance(result, case.ground_truth, case.mask))
        confident_mask = case.mask * (1 - low_confidence_mask)
        easel_metrics[confident_fraction].append(float(confident_mask.sum() / case.mask.sum()))
        if confident_mask.any():
            easel_metrics[confident_psnr].append(float(compute_masked_psnr(image, case.ground_truth, confident_mask)))
        if extra_references:
            image = run_node(**dict(zip(EXTRA_REFERENCE_INPUTS, extra_references, strict=False)))[0]
            final_distance = compute_perceptual_distance(image, case.ground_truth, case.mask)
            easel_metrics[change].append(final_distance - easel_metrics[distance][-1])
            easel_metrics[gain].append(
                float(compute_masked_psnr(image, case.ground_truth, case.mask)) - easel_metrics[psnr][-1]
            )
    for name, format_spec in METRIC_FORMATS.items():
        means = (
            format(np.mean(metrics[name]), format_spec) if metrics[name] else ""
            for metrics in (baseline_metrics, easel_metrics)
        )
        yield dict(zip(("Measure", "OpenCV", "Aligned Fill"), (name, *means), strict=True))
    for name in times:
        speed = sum(baseline_metrics[name]) / sum(easel_metrics[name])
        yield {"Measure": f"Speed by {name}", "OpenCV": "1x", "Aligned Fill": f"{speed:.2f}x"}


def benchmark_hard_cases() -> Iterator[TableRow]:
    """Wider baselines between the same photos, and holes that span a wall and the ground."""
    return benchmark_aligned_fill(HARD_CASES_TABLE)


def benchmark_aligned_fill_scaling() -> Iterator[TableRow]:
    """Fill 100 px holes in the upscaled sample pair. Memory is NumPy's and OpenCV's arrays, less the two outputs."""
    for size in (Size(820, 1220), Size(4000, 6000), Size(8200, 12200)):
        image, mask, reference = build_enlarged_pair(size, Size(0, 0))
        copy_seconds = min(measure_cpu_time(image.numpy().copy)[1] for _ in range(2))
        for hole_count in (1, 20):
            for index in range(7, 7 + hole_count):
                top, left = size.height * (1 + 5 * (index // 5 % 4)) // 20, size.width * (1 + 5 * (index % 5)) // 25
                mask[:, top : top + 100, left : left + 100] = 1
            run_node = partial(call_node, AlignedFill, target=image, mask=mask, reference=reference)
            seconds = min(measure_cpu_time(run_node)[1] for _ in range(2))
            tracemalloc.start()
            run_node()
            peak_bytes = tracemalloc.get_traced_memory()[1] - image.nbytes - mask.nbytes
            tracemalloc.stop()
            yield {
                "Megapixels": round(size.height * size.width / 1e6),
                "Holes": hole_count,
                "CPU seconds": f"{seconds:.2f}",
                "One copy of the photo": f"{copy_seconds:.2f}",
                "Peak MB": round(peak_bytes / 1e6),
            }
