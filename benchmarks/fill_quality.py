"""LeftRefill's use of its references on the miniature's held-out scenes, and its parity with diffusers."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ..attention.cross_view import attend_to_all_references
from ..attention.intercept import intercept_attention
from ..families.presets import SamplerSettings
from ..harness.calls import call_node, decode_and_crop, run_fill
from ..harness.checkpoints import load_miniature
from ..harness.metrics import compute_masked_psnr, format_mean_with_interval, is_peak_in_region
from ..harness.miniature.examples import make_held_out_cases
from ..harness.parity import ParityCase, compute_relative_error
from ..harness.partial_views import build_partial_view_job
from ..harness.reporting import TableRow
from ..imaging.pipelines.canvas.layout import Layout
from ..nodes.fill.sampling import LeftRefillAttention, build_sampling_inputs
from ..samplers.leftrefill.job import RefillJob
from ..samplers.leftrefill.multi_reference import SHARED_TARGET_WRAPPER_KEY, get_target_halves, replace_target_halves
from ..samplers.leftrefill.refill import prepare_refill, resolve_sampling, sample_refill

SCENE_COUNT = 64
MULTI_VIEW_SCENE_COUNT = 32
FUSION_SCENE_COUNT = 24
SHORT_STEP_COUNT = 20


def evaluate_reference_use() -> Iterator[TableRow]:
    """Measure masked PSNR at the nodes' defaults over 64 scenes, with 95% confidence intervals."""
    checkpoint, cases = load_miniature(), make_held_out_cases(SCENE_COUNT)
    reference_variants = {
        "right": cases.reference,
        "another scene": cases.reference.roll(1, 0),
        "flat grey": torch.full_like(cases.reference, 0.5),
    }
    scores = {}
    for name, references in reference_variants.items():
        job = checkpoint.build_fill_job_per_target(cases.target, cases.mask, references)
        scores[name] = compute_masked_psnr(run_fill(job), cases.target, cases.mask)
        gain = scores["right"] - scores[name]
        yield {
            "Reference": name,
            "dB": format_mean_with_interval(scores[name]),
            "Lead of the right one": format_mean_with_interval(gain),
        }


def evaluate_reference_counts() -> Iterator[TableRow]:
    """Fill 32 scenes on the multi-view miniature at the defaults. Each reference shows under half of the hole."""
    scores = {}
    for reference_count in (1, 2, 4):
        job, compute_psnr = build_partial_view_job(True, MULTI_VIEW_SCENE_COUNT, reference_count)
        scores[reference_count] = compute_psnr(run_fill(job))
        gain = scores[reference_count] - scores[1]
        yield {
            "References": reference_count,
            "dB in the hole": format_mean_with_interval(scores[reference_count]),
            "Gain": format_mean_with_interval(gain),
        }


def evaluate_unrelated_reference() -> Iterator[TableRow]:
    """Add another scene as a second reference, over 32 scenes at 20 steps."""
    cases = make_held_out_cases(MULTI_VIEW_SCENE_COUNT)
    reference_pairs = torch.stack([cases.reference, cases.reference.roll(1, 0)], 1)
    for name, checkpoint in (("Single-view", load_miniature()), ("Multi-view", load_miniature(multi_view=True))):
        single_job, pair_job = (
            checkpoint.build_fill_job_per_target(cases.target, cases.mask, references)
            for references in (cases.reference, reference_pairs)
        )
        unfiltered_layout = Layout(
            tuple(replace(target, is_view_used=(True, True)) for target in pair_job["layout"].targets)
        )
        single_psnr, *pair_psnrs = (
            compute_masked_psnr(run_fill(job, steps=SHORT_STEP_COUNT, sampler_name="euler"), cases.target, cases.mask)
            for job in (single_job, pair_job, pair_job | {"layout": unfiltered_layout})
        )
        changes = dict(
            zip(
                ("Change", "If it were used"),
                (format_mean_with_interval(psnr - single_psnr) for psnr in pair_psnrs),
                strict=True,
            )
        )
        exclusion_counts = f"{(~pair_job['layout'].is_view_used).sum(0).tolist()}"
        yield {
            "Tokens": name,
            "Alone, dB": format_mean_with_interval(single_psnr),
            **changes,
            "Left out [right, other]": exclusion_counts,
        }


def fill_with_fusion_strategy(job: dict[str, Any], use_joint_attention: bool, average_predictions: bool) -> Any:
    """Fill `job` with single-view tokens and several references.

    Easel sets `average_predictions` but not `use_joint_attention`. The authors' code sets neither.
    """
    refill, reference_count, rng = prepare_refill(RefillJob(**job), 1.0), job["layout"].view_count, random.Random(0)

    def select_random_prediction(executor: WrapperExecutor, network: Any, conds: Any, x: Any, *args: Any) -> Any:
        x, selected_indices = (
            replace_target_halves(x, get_target_halves(x, reference_count)[:, :1], reference_count),
            [rng.randrange(reference_count)],
        )
        return [
            replace_target_halves(x0, get_target_halves(x0, reference_count)[:, selected_indices], reference_count)
            for x0 in executor(network, conds, x, *args)
        ]

    if use_joint_attention:
        intercept_attention(refill.model, "Joint attention", partial(attend_to_all_references, views=reference_count))
    if not average_predictions:
        refill.model.remove_wrappers_with_key(WrappersMP.CALC_COND_BATCH, SHARED_TARGET_WRAPPER_KEY)
        refill.model.add_wrapper_with_key(
            WrappersMP.CALC_COND_BATCH, SHARED_TARGET_WRAPPER_KEY, select_random_prediction
        )
    defaults = SamplerSettings(**{widget.id: widget.default for widget in build_sampling_inputs()})
    return decode_and_crop(
        job, sample_refill(refill, resolve_sampling(RefillJob(**job), replace(defaults, steps=SHORT_STEP_COUNT)))
    )


def evaluate_fusion_strategies() -> Iterator[TableRow]:
    """Fuse four partial references on the single-reference miniature, over 24 scenes at 20 steps."""
    job, compute_psnr = build_partial_view_job(False, FUSION_SCENE_COUNT, 1)
    single_psnr = compute_psnr(run_fill(job, steps=SHORT_STEP_COUNT))
    yield {
        "Attention": "first reference only",
        "Each step keeps": "",
        "dB": format_mean_with_interval(single_psnr),
        "Gain": "",
    }
    job, _ = build_partial_view_job(False, FUSION_SCENE_COUNT, 4)
    for use_joint_attention in (False, True):
        for average_predictions in (False, True):
            scores = compute_psnr(fill_with_fusion_strategy(job, use_joint_attention, average_predictions))
            yield {
                "Attention": "over all references" if use_joint_attention else "within each canvas",
                "Each step keeps": "the mean" if average_predictions else "one canvas at random",
                "dB": format_mean_with_interval(scores),
                "Gain": format_mean_with_interval(scores - single_psnr),
            }


def evaluate_attention_maps() -> Iterator[TableRow]:
    """Count the heat maps whose peak is on the masked object, over 32 scenes at 20 steps."""
    cases = make_held_out_cases(MULTI_VIEW_SCENE_COUNT)
    subject_mask, blank_reference = cases.subject_in_reference, torch.full_like(cases.reference, 0.5)
    for name, multi_view, references, expected_region in (
        ("one reference", False, cases.reference[:, None], subject_mask),
        (
            "a blank, then the reference",
            True,
            torch.stack([blank_reference, cases.reference], 1),
            torch.cat([0 * subject_mask, subject_mask], 2),
        ),
    ):
        job = load_miniature(multi_view).build_fill_job_per_target(cases.target, cases.mask, references)
        hits = is_peak_in_region(expected_region, call_node(LeftRefillAttention, **job, steps=SHORT_STEP_COUNT)[1])
        yield {
            "Case": name,
            "Peak on the object": f"{hits.sum()} of {len(hits)}",
            "Chance": f"{expected_region.mean():.0%}",
        }


def evaluate_diffusers_parity() -> Iterator[TableRow]:
    """Measure the final latent's relative error against diffusers and transformers, on shared random weights."""
    case = ParityCase()
    prediction, last_state = case.sample_with_diffusers()
    authors_start, authors_start_and_end = case.sample_with_diffusers(full_noise=True)
    for name, expected in {
        "same start, last clean prediction": prediction,
        "the authors' start": authors_start,
        "the authors' end": last_state,
        "both": authors_start_and_end,
    }.items():
        yield {"Compared with": name, "Error": f"{compute_relative_error(case.easel_latent, expected):.1e}"}
