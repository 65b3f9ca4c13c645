"""Quality of masked-token sampling on the trained miniature transformers, through the fill nodes at their defaults."""

import logging
import math
import re
from dataclasses import replace

import pytest
import torch

from easel.harness.calls import run_fill
from easel.harness.checkpoints import load_causal_miniature, load_miniature_transformer
from easel.harness.drifting_model import add_key_drift
from easel.harness.editing_models import is_supported_by_host
from easel.harness.metrics import compute_masked_psnr
from easel.harness.miniature.examples import make_held_out_square_case
from easel.harness.token_counter import attach_query_counter
from easel.samplers.fast import monitoring

GROUND_TRUTHS, MASKS, REFERENCES = map(torch.cat, zip(*map(make_held_out_square_case, range(6)), strict=True))
# The quality targets of docs/measurements.md.
MIN_PSNR_TO_EXACT_DB = 32
MAX_PSNR_LOSS_DB = 0.3


@pytest.fixture(scope="module")
def transformer():
    return load_miniature_transformer()


def fill_cases(transformer, references=REFERENCES, **settings):
    """Fill one case for each of `references`, and return the images and the total number of computed tokens."""
    model, query_counts = attach_query_counter(transformer.model)
    cases = zip(GROUND_TRUTHS.split(1), MASKS.split(1), references.split(1), strict=False)
    images = [
        run_fill(transformer.build_fill_job(*case), model=model, seed=seed, **settings)
        for seed, case in enumerate(cases)
    ]
    return torch.cat(images), sum(query_counts)


@pytest.fixture(scope="module")
def exact_result(transformer):
    return fill_cases(transformer)


@pytest.fixture(scope="module")
def fast_result(transformer):
    return fill_cases(transformer, speed="fast")


def compute_mean_psnr(images, expected):
    return compute_masked_psnr(images, expected[: len(images)], MASKS[: len(images)]).mean()


def test_matching_reference_outperforms_a_mismatched_reference(transformer, exact_result):
    exact_images, _ = exact_result
    mismatched_images, _ = fill_cases(transformer, references=REFERENCES[1:4])
    assert compute_mean_psnr(exact_images[:3], GROUND_TRUTHS) > compute_mean_psnr(mismatched_images, GROUND_TRUTHS) + 2


def test_fast_is_closer_to_exact_than_fewer_steps_at_no_higher_cost(transformer, exact_result, fast_result):
    (exact_images, exact_token_count), (fast_images, fast_token_count) = exact_result, fast_result
    baseline_images, baseline_token_count = fill_cases(transformer, steps=7)
    assert fast_token_count <= baseline_token_count < 0.4 * exact_token_count
    assert compute_mean_psnr(fast_images, exact_images) > compute_mean_psnr(baseline_images, exact_images)


def test_fast_meets_the_psnr_targets(exact_result, fast_result):
    (exact_images, _), (fast_images, _) = exact_result, fast_result
    assert compute_mean_psnr(fast_images, exact_images) > MIN_PSNR_TO_EXACT_DB
    assert (
        compute_mean_psnr(fast_images, GROUND_TRUTHS)
        > compute_mean_psnr(exact_images, GROUND_TRUTHS) - MAX_PSNR_LOSS_DB
    )


def test_log_reports_the_passes_and_the_drift(transformer, caplog):
    with caplog.at_level(logging.INFO):
        fill_cases(transformer, REFERENCES[:1], speed="fast")
    assert re.search(r"3 full passes and 12 over the masked tokens.*drift was at most 0\.[1-6]", caplog.text)


@pytest.mark.parametrize("rate", [2, 12])
def test_drifting_cache_restarts_the_run_and_stays_near_exact(transformer, exact_result, monkeypatch, rate):
    drifting = replace(transformer, model=add_key_drift(transformer.model, rate))
    images, _ = fill_cases(drifting, REFERENCES[:2], speed="fast")
    monkeypatch.setattr(monitoring, "MAX_DRIFT", math.inf)
    unchecked_images, _ = fill_cases(drifting, REFERENCES[:2], speed="fast")
    assert compute_mean_psnr(images, exact_result[0]) > MIN_PSNR_TO_EXACT_DB
    assert compute_mean_psnr(unchecked_images, exact_result[0]) < MIN_PSNR_TO_EXACT_DB


@pytest.mark.skipif(not is_supported_by_host("qwen21"), reason="this ComfyUI has no qwen21")
@pytest.mark.parametrize(("settings", "baseline_steps"), [({}, 7), ({"scheduler": "turbo"}, 5)])
def test_causal_prefix_model_stays_closer_to_exact_than_fewer_steps(settings, baseline_steps):
    checkpoint = load_causal_miniature()
    exact_images, _ = fill_cases(checkpoint, **settings)
    fast_images, fast_token_count = fill_cases(checkpoint, speed="fast", **settings)
    baseline_images, baseline_token_count = fill_cases(checkpoint, steps=baseline_steps)
    # The median, since a scene near a bifurcation ends in another fill, and one of those dominates a mean of six.
    fast_psnr, baseline_psnr = (
        compute_masked_psnr(images, exact_images, MASKS).median() for images in (fast_images, baseline_images)
    )
    assert fast_token_count <= baseline_token_count
    assert fast_psnr > MIN_PSNR_TO_EXACT_DB
    assert fast_psnr > baseline_psnr
