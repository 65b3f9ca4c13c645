"""LeftRefill Sampler's `fast` mode against `exact`, and against `exact` with as few steps as take the same time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..nodes.fill.sampling import LeftRefillSampler
from .calls import call_node, decode_and_crop
from .metrics import compute_masked_psnr, format_mean_with_interval
from .reporting import TableRow
from .timing import measure_task

SamplingCase = tuple[dict[str, Any], torch.Tensor, torch.Tensor]  # (sampler inputs, ground truths, masks)
MetricFunction = Callable[[torch.Tensor, torch.Tensor], dict[str, torch.Tensor]]


def compare_speed_modes(
    cases: Sequence[SamplingCase], steps: int, compute_metrics: MetricFunction | None = None, **widgets: Any
) -> Iterator[TableRow]:
    """Yield a row per sampler and mode. Times cover the sampler node only.

    `compute_metrics` adds columns, from the results and ground truths [B, H, W, 3] of each case.
    """

    def run_sampler(**overrides: Any) -> tuple[list[torch.Tensor], float]:
        measurement = measure_task(
            lambda: [call_node(LeftRefillSampler, **job, **widgets | overrides) for job, *_ in cases]
        )
        images = [decode_and_crop(job, latent) for (job, *_), latent in zip(cases, measurement.result, strict=True)]
        return images, measurement.seconds

    def compute_hole_psnr(results: list[torch.Tensor], expected_images: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(
            [
                compute_masked_psnr(result, expected, case[2])
                for result, expected, case in zip(results, expected_images, cases, strict=True)
            ]
        )

    def format_row(sampler: str, name: str, results: list[torch.Tensor], seconds: float) -> TableRow:
        metrics = (
            [compute_metrics(*pair) for pair in zip(results, ground_truths, strict=True)] if compute_metrics else [{}]
        )
        return {
            "Sampler": sampler,
            "Run": name,
            "Seconds": f"{seconds:.1f}",
            "Speed": f"{exact_seconds / seconds:.2f}x",
            "dB in the hole": format_mean_with_interval(compute_hole_psnr(results, ground_truths)),
            "Change": format_mean_with_interval(
                compute_hole_psnr(results, ground_truths) - compute_hole_psnr(exact, ground_truths)
            ),
            "dB to exact": "" if results is exact else format_mean_with_interval(compute_hole_psnr(results, exact)),
        } | {
            metric: f"{torch.cat([case_metrics[metric] for case_metrics in metrics]).mean():.3f}"
            for metric in metrics[0]
        }

    ground_truths, setup_seconds = (
        [ground_truth for _, ground_truth, _ in cases],
        min(run_sampler(steps=1)[1] for _ in range(2)),
    )
    for sampler in ("euler_ancestral", "euler"):
        exact, exact_seconds = run_sampler(sampler_name=sampler, steps=steps)
        yield format_row(sampler, "exact", exact, exact_seconds)
        fast, fast_seconds = run_sampler(sampler_name=sampler, steps=steps, speed="fast")
        yield format_row(sampler, "fast", fast, fast_seconds)
        time_fraction = (fast_seconds - setup_seconds) / (exact_seconds - setup_seconds)
        reduced_steps = min(max(1 + math.ceil(time_fraction * (steps - 1)), 1), steps)
        yield format_row(sampler, f"{reduced_steps} steps", *run_sampler(sampler_name=sampler, steps=reduced_steps))
    second_order_settings = {"sampler_name": "dpmpp_2m", "scheduler": "sgm_uniform", "steps": reduced_steps}
    yield format_row("dpmpp_2m, sgm_uniform", f"{reduced_steps} steps", *run_sampler(**second_order_settings))
