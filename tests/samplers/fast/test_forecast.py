"""Prediction forecasting, through `speed: fast` and the Fast Sampling node."""

import logging

import comfy.samplers
import nodes as stock
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_custom_sampler import CFGGuider, DualCFGGuider
from comfy_extras.nodes_pag import PerturbedAttentionGuidance
from hypothesis import given
from hypothesis import strategies as st

from easel.families.schedule import compute_sigmas
from easel.harness.calls import call_node, decode_and_crop, run_fill
from easel.harness.metrics import compute_masked_psnr
from easel.harness.miniature.examples import make_held_out_cases, make_held_out_partial_views
from easel.nodes.fill.sampling import LeftRefillConditioning
from easel.nodes.patches import FastSampling
from easel.samplers.fast.forecast import LinearExtrapolator, compute_forecast_times, select_evaluated_steps
from easel.samplers.seeded import sample_latent

MIN_PSNR_TO_EXACT_DB = 32  # fast sampling's quality target in docs/measurements.md


def run_fill_and_count_passes(job, **widgets):
    """Return the filled image and the number of forward passes per canvas."""
    model, batch_sizes = job["model"].clone(), []

    def record_batch_size(executor, x, *args, **kwargs):
        batch_sizes.append(len(x))
        return executor(x, *args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "spy", record_batch_size)
    return run_fill(job, model=model, **widgets), sum(batch_sizes) // job["layout"].batch_size


@given(st.integers(11, 1000), st.booleans(), st.floats(1, 12))
def test_evaluated_steps_are_sparse_and_include_both_ends_of_the_schedule(steps, is_flow, shift):
    sigmas = [shift * time / (1 + (shift - 1) * time) for time in torch.linspace(1, 0, steps + 1).tolist()]
    indices = select_evaluated_steps(compute_forecast_times(sigmas, is_flow), is_flow)
    assert indices == sorted(set(indices))
    assert indices[:2] == [0, 1]
    assert indices[-1] == steps - (1 if is_flow or steps > 32 else 2)
    assert len(indices) <= max(10, steps / 3)


@given(st.floats(-9, 9), st.floats(-9, 9), st.integers(0, 50), st.integers(1, 9), st.floats(0, 9))
def test_linear_function_is_extrapolated_exactly(intercept, slope, first_time, interval, horizon):
    def evaluate_line(time):
        return torch.tensor(intercept + slope * time, dtype=torch.float64)

    extrapolator, last_time = LinearExtrapolator(), first_time + interval
    extrapolator.add_point(first_time - 1, evaluate_line(99))  # an outlier, which later points evict
    for time in (first_time, last_time, last_time):  # a repeated time replaces its point
        extrapolator.add_point(time, evaluate_line(time))
    assert torch.isclose(
        extrapolator.extrapolate_to(last_time + horizon), evaluate_line(last_time + horizon), atol=1e-6
    )


def test_fast_is_closer_to_exact_than_fewer_steps_at_equal_cost(miniature):
    cases = make_held_out_cases(3)
    job = miniature.build_fill_job_per_target(cases.target, cases.mask, cases.reference)
    job |= {"sampler_name": "euler", "scheduler": "normal"}
    exact, exact_pass_count = run_fill_and_count_passes(job, steps=20)
    fast, fast_pass_count = run_fill_and_count_passes(job, steps=20, speed="fast")
    baseline, baseline_pass_count = run_fill_and_count_passes(job, steps=6)
    assert exact_pass_count == 40
    assert fast_pass_count == 11
    assert baseline_pass_count == 12
    assert (
        compute_masked_psnr(fast, exact, cases.mask).mean()
        > compute_masked_psnr(baseline, exact, cases.mask).mean() + 3
    )


@pytest.mark.parametrize("sampler_name", ["heun", "dpmpp_2m", "uni_pc"])
def test_fast_approximates_deterministic_samplers_in_under_half_the_passes(job, scene, sampler_name):
    settings = {"sampler_name": sampler_name, "scheduler": "normal", "steps": 20}
    exact, exact_pass_count = run_fill_and_count_passes(job, **settings)
    fast, fast_pass_count = run_fill_and_count_passes(job, **settings, speed="fast")
    assert fast_pass_count < exact_pass_count / 2
    assert compute_masked_psnr(fast, exact, scene[1]) > MIN_PSNR_TO_EXACT_DB


@pytest.mark.parametrize("sampler_name", ["euler_ancestral", "dpmpp_2m_sde", "dpmpp_sde"])
def test_fast_is_closer_to_exact_than_fewer_steps_on_stochastic_samplers(small_job, scene, sampler_name):
    job = small_job | {"sampler_name": sampler_name, "scheduler": "normal"}
    exact, exact_pass_count = run_fill_and_count_passes(job, steps=20)
    fast, fast_pass_count = run_fill_and_count_passes(job, steps=20, speed="fast")
    baseline, baseline_pass_count = run_fill_and_count_passes(job, steps=6)
    assert fast_pass_count <= baseline_pass_count < exact_pass_count / 2
    assert compute_masked_psnr(fast, exact, scene[1]) > compute_masked_psnr(baseline, exact, scene[1])


@pytest.mark.parametrize("second_cfg", [1.0, 2.0])
def test_forecast_is_independent_of_the_guider_conditioning_order(miniature, second_cfg):
    positive, negative = miniature.encode_fill_prompts().values()
    noise, sigmas = torch.randn(1, 4, 8, 8), compute_sigmas(miniature.model, "normal", 20)

    def run_guider(guider):
        return guider.sample(noise, torch.zeros_like(noise), comfy.samplers.sampler_object("euler"), sigmas, seed=0)

    model = call_node(FastSampling, model=miniature.model)
    prompts = {"cond1": positive, "cond2": negative, "negative": negative}
    dual_guider = call_node(DualCFGGuider, model=model, **prompts, cfg_conds=3.0, cfg_cond2_negative=second_cfg)
    cfg_guider = call_node(CFGGuider, model=model, positive=positive, negative=negative, cfg=3.0)
    assert torch.allclose(run_guider(dual_guider), run_guider(cfg_guider), atol=1e-3)


def test_fast_approximates_exact_with_multiple_references(multi_view):
    target, mask, references = make_held_out_partial_views(0, view_count=2)
    job = multi_view.build_fill_job(target, mask, references)
    exact, fast = (run_fill(job, speed=speed, sampler_name="euler", steps=20) for speed in ("exact", "fast"))
    assert compute_masked_psnr(fast, exact, mask) > MIN_PSNR_TO_EXACT_DB


def test_fast_approximates_exact_on_flux_in_ten_passes(family_job, scene):
    job = family_job("flux", references=2)
    settings = {"steps": 20, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    fast, pass_count = run_fill_and_count_passes(job, **settings, speed="fast")
    assert pass_count == 10
    assert compute_masked_psnr(fast, run_fill(job, **settings), scene[1]) > 35


def test_additional_model_call_of_a_guidance_patch_is_forecast_separately(job, scene):
    # A lower `scale` has almost no effect on the miniature.
    pag_model = call_node(PerturbedAttentionGuidance, model=job["model"], scale=100.0)
    without_pag, exact = (
        run_fill(job, model=model, steps=30, sampler_name="euler") for model in (job["model"], pag_model)
    )
    fast = run_fill(job, model=pag_model, steps=30, sampler_name="euler", speed="fast")
    assert compute_masked_psnr(fast, exact, scene[1]) > compute_masked_psnr(without_pag, exact, scene[1]) + 3


def test_patch_applied_twice_with_ksampler_equals_speed_fast(small_job):
    model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **small_job)
    settings = {"steps": 50, "cfg": 2.5, "sampler_name": "euler_ancestral", "scheduler": "ddim_uniform"}
    model = call_node(FastSampling, model=call_node(FastSampling, model=model))
    result = call_node(
        stock.KSampler, model=model, positive=positive, negative=negative, latent_image=latent, **settings
    )
    assert torch.equal(decode_and_crop(small_job, result), run_fill(small_job, speed="fast"))


def test_short_schedule_is_sampled_exactly_with_one_warning(small_job, caplog):
    with caplog.at_level(logging.WARNING):
        assert torch.equal(run_fill(small_job, steps=5, speed="fast"), run_fill(small_job, steps=5))
    assert caplog.text.count("nothing to skip") == 1


def test_restart_at_an_earlier_sigma_evaluates_the_network(small_job):
    def sample_with_restart(model, x, sigmas, extra_args, **_):
        for sigma in (*sigmas[:20], sigmas[3]):
            prediction = model(x, sigma[None], **extra_args)
        return prediction

    base_model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **small_job)
    sigmas = comfy.samplers.calculate_sigmas(base_model.get_model_object("model_sampling"), "normal", 50)
    sampler = comfy.samplers.KSAMPLER(sample_with_restart)
    args = torch.randn_like(latent["samples"]), positive, negative, 2.5, base_model.load_device, sampler, sigmas
    exact, fast = (
        comfy.samplers.sample(model, *args, latent_image=latent["samples"])
        for model in (base_model, call_node(FastSampling, model=base_model))
    )
    assert torch.allclose(fast, exact, atol=1e-4)


def test_ascending_sigmas_are_sampled_exactly_with_a_warning(small_job, caplog):
    model, *prompts, latent, _ = call_node(LeftRefillConditioning, **small_job, denoise=0.5)
    args = prompts, latent, torch.linspace(0.1, 5, 13), 1.0, "euler", 0
    assert torch.equal(sample_latent(call_node(FastSampling, model=model), *args), sample_latent(model, *args))
    assert "requires descending sigmas" in caplog.text


def test_context_windows_are_rejected(job):
    with pytest.raises(ValueError, match="Context Windows"):
        run_fill(job, model=call_node(ContextWindowsManualNode, model=job["model"]), speed="fast")
