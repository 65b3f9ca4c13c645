"""The quality of `fast` sampling, against `exact` and against `exact` with fewer steps at equal cost."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any
from unittest.mock import patch

import torch

from ..harness.calls import Checkpoint, concatenate_jobs, run_fill
from ..harness.checkpoints import load_causal_miniature, load_miniature, load_miniature_transformer
from ..harness.drifting_model import add_key_drift
from ..harness.metrics import compute_masked_psnr, format_mean_with_interval
from ..harness.miniature.examples import make_held_out_cases, make_held_out_partial_views, make_held_out_square_case
from ..harness.reporting import TableRow
from ..harness.speed_modes import compare_speed_modes
from ..harness.token_counter import attach_query_counter
from ..samplers.fast import monitoring

DRIFT_RATES = 0, 2, 5, 12


def compare_on_miniature(scene_count: int, steps: int) -> Iterator[TableRow]:
    cases = make_held_out_cases(scene_count)
    job = load_miniature().build_fill_job_per_target(cases.target, cases.mask, cases.reference)
    yield from compare_speed_modes([(job, cases.target, cases.mask)], steps)


def evaluate_fast_mode() -> Iterator[TableRow]:
    """Sample 64 scenes on the miniature at 50 steps. The last row is compared with exact `euler`."""
    yield from compare_on_miniature(64, 50)


def evaluate_fast_mode_short_schedule() -> Iterator[TableRow]:
    """Sample 16 scenes on the miniature at 20 steps. The last row is compared with exact `euler`."""
    yield from compare_on_miniature(16, 20)


def evaluate_fast_mode_multi_view() -> Iterator[TableRow]:
    """Sample 12 scenes with four references on the multi-view miniature, at 50 steps."""
    checkpoint, cases = load_miniature(multi_view=True), [make_held_out_partial_views(index) for index in range(12)]
    targets, masks, _ = map(torch.cat, zip(*cases, strict=True))
    yield from compare_speed_modes(
        [(concatenate_jobs(checkpoint.build_fill_job(*case) for case in cases), targets, masks)], 50
    )


def compare_on_transformer(
    checkpoint: Checkpoint, reference_count: int, steps: int, scheduler: str = "simple", scene_count: int = 64
) -> Iterator[TableRow]:
    """Yield a row per mode. Scenes run singly, because a batch computes the union of its masks for every element."""
    cases = [make_held_out_square_case(index, reference_count) for index in range(scene_count)]
    ground_truths, masks, _ = map(torch.cat, zip(*cases, strict=True))
    jobs = [checkpoint.build_fill_job(*case) for case in cases]

    def run_jobs(jobs: list[dict[str, Any]], **overrides: Any) -> tuple[torch.Tensor, int]:
        model, query_counts = attach_query_counter(checkpoint.model)
        settings = {"steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": scheduler} | overrides
        results = [run_fill(job, model=model, seed=seed, **settings) for seed, job in enumerate(jobs)]
        return torch.cat(results), sum(query_counts)

    def format_row(name: str, results: torch.Tensor, token_count: int) -> TableRow:
        psnr, exact_psnr = (compute_masked_psnr(images, ground_truths, masks) for images in (results, exact))
        psnr_to_exact = compute_masked_psnr(results, exact, masks)
        return {
            "Case": f"{reference_count} references, {steps} steps",
            "Run": name,
            "Work": f"{token_count / exact_token_count:.0%}",
            "dB to the truth": format_mean_with_interval(psnr),
            "Change": format_mean_with_interval(psnr - exact_psnr),
            "dB to exact": "" if results is exact else format_mean_with_interval(psnr_to_exact),
        }

    exact, exact_token_count = run_jobs(jobs)
    yield format_row("exact", exact, exact_token_count)
    fast, fast_token_count = run_jobs(jobs, speed="fast")
    yield format_row("fast", fast, fast_token_count)
    # A prefix that the host caches costs the same at any step count.
    one_step_count, two_step_count = (run_jobs(jobs[:1], steps=count, scheduler="simple")[1] for count in (1, 2))
    step_count = 1 + (fast_token_count / len(jobs) - one_step_count) / (two_step_count - one_step_count)
    for baseline_steps in sorted({math.ceil(step_count), min(2 * math.ceil(step_count), steps - 1)}):
        yield format_row(f"{baseline_steps} steps", *run_jobs(jobs, steps=baseline_steps, scheduler="simple"))
    if reference_count == 1 and steps in (20, 25):
        wrong_references = (references for _, _, references in [*cases[1:], cases[0]])
        wrong_reference_jobs = [
            checkpoint.build_fill_job(target, mask, wrong_reference)
            for (target, mask, _), wrong_reference in zip(cases, wrong_references, strict=True)
        ]
        yield format_row("exact, wrong reference", *run_jobs(wrong_reference_jobs))


def evaluate_masked_token_sampling() -> Iterator[TableRow]:
    """Sample 64 scenes, 10% masked, on the miniature transformer. Work is the number of tokens computed."""
    for reference_count, steps in ((1, 20), (1, 4), (4, 20)):
        yield from compare_on_transformer(load_miniature_transformer(), reference_count, steps)


def evaluate_causal_prefix_sampling() -> Iterator[TableRow]:
    """Sample 64 scenes, 10% masked, on the miniature of Qwen Image 2.1. Work is the number of tokens computed."""
    for steps, scheduler in ((25, "simple"), (40, "simple"), (8, "turbo")):
        yield from compare_on_transformer(load_causal_miniature(), 1, steps, scheduler)


def evaluate_backoff() -> Iterator[TableRow]:
    """Sample 16 scenes at 20 steps on the miniature transformer, with its keys made to drift at several rates."""
    checkpoint, cases = load_miniature_transformer(), [make_held_out_square_case(index, 1) for index in range(16)]
    jobs, masks = [checkpoint.build_fill_job(*case) for case in cases], torch.cat([case[1] for case in cases])

    def run_jobs(rate: float, speed: str) -> tuple[torch.Tensor, int]:
        model, query_counts = attach_query_counter(add_key_drift(checkpoint.model, rate))
        results = [run_fill(job, model=model, seed=seed, speed=speed) for seed, job in enumerate(jobs)]
        return torch.cat(results), sum(query_counts)

    exact, exact_token_count = run_jobs(0, "exact")
    for rate, (name, limit) in product(DRIFT_RATES, (("on", monitoring.MAX_DRIFT), ("off", math.inf))):
        with patch.object(monitoring, "MAX_DRIFT", limit):
            results, token_count = run_jobs(rate, "fast")
        psnr = compute_masked_psnr(results, exact, masks)
        yield {
            "Drift rate": str(rate),
            "Backoff": name,
            "Work": f"{token_count / exact_token_count:.0%}",
            "Median dB to exact": f"{psnr.median():.1f}",
            "Worst dB": f"{psnr.min():.1f}",
        }
