"""Inversion and reconstruction, on trained weights and on every prediction type."""

import nodes as stock
import pytest
import torch
from comfy.samplers import calculate_sigmas, sampler_object
from comfy_extras.nodes_custom_sampler import Guider_Basic, Noise_EmptyNoise, Noise_RandomNoise, SamplerCustomAdvanced
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.families.schedule import get_sigma_table
from easel.harness import cifar
from easel.harness.calls import call_node
from easel.harness.editing import reconstruct_latent, run_inversion, sample_edited_latent
from easel.harness.gaussian import build_gaussian_model
from easel.nodes.edit.inversion import FreeInvSamplers
from easel.samplers.freeinv.solver import SOLVERS, build_sigma_schedule
from easel.samplers.freeinv.transforms import TRANSFORMS
from easel.tests.samplers.freeinv.conftest import compute_max_error

PROMPT = cifar.EMPTY_CONDITIONING
PREDICTION_TYPES = list(cifar.PREDICTION_TYPES)
parametrize_prediction_types = pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)


def build_gaussian_job(prediction_type="eps", shape=(2, 3, 8, 12)):
    prompts = dict.fromkeys(("source", "positive", "negative"), PROMPT)
    model = build_gaussian_model(prediction_type)
    return {"model": model, "latent": {"samples": torch.randn(shape)}, "editor": "none", **prompts}


def compute_inverted_noise(inversion):
    """Return the last latent of `inversion` at diffusers' variance-preserving scale."""
    return inversion.trajectory[-1] / (1 + inversion.sigmas[-1] ** 2) ** 0.5


def run_custom_sampler(model, sampler, sigmas, latent, noise=None):
    guider = Guider_Basic(model)
    guider.set_conds(PROMPT)
    inputs = {"noise": noise or Noise_EmptyNoise(), "guider": guider, "sampler": sampler, "sigmas": sigmas}
    return call_node(SamplerCustomAdvanced, **inputs, latent_image=latent)[0]


def test_ddim_matches_diffusers_in_both_directions():
    images, model = cifar.sample_image_crops(1), cifar.load_cifar_model()
    with torch.inference_mode():
        expected_noise, expected_reconstruction = cifar.run_diffusers_round_trip(images, 7)
    job = {"model": model, "latent": {"samples": images}, "source": PROMPT, "transform": "none", "strength": 1.0}
    ddim, lookahead = (run_inversion(job, steps=7, solver=solver) for solver in ("ddim", "lookahead"))
    reconstruction = reconstruct_latent(model, images, PROMPT, steps=7, solver="ddim", transform="none")
    assert compute_max_error(compute_inverted_noise(ddim), expected_noise) < 1e-3
    assert compute_max_error(reconstruction, expected_reconstruction) < 1e-3
    assert compute_max_error(compute_inverted_noise(lookahead), expected_noise) > 0.1  # negative control


def test_lookahead_has_lower_reconstruction_error_than_ddim_on_trained_weights():
    images, model = cifar.sample_image_crops(1), cifar.load_cifar_model("flow")
    lookahead_mse, ddim_mse = (
        (reconstruct_latent(model, images, PROMPT, steps=10, solver=solver) - images).square().mean()
        for solver in ("lookahead", "ddim")
    )
    assert 10 * (ddim_mse / lookahead_mse).log10() > 5


@settings(max_examples=25)
@given(
    st.sampled_from(PREDICTION_TYPES),
    st.sampled_from(TRANSFORMS),
    st.sampled_from([(1, 3, 5, 9), (18, 3, 8, 8), (1, 3, 1, 8, 8), (2, 3, 3, 4, 12)]),
    st.floats(0.1, 1),
    st.integers(1, 2),
)
def test_reconstruction_error_decreases_with_step_count(prediction_type, transform, shape, strength, branch_count):
    latent = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    widgets = {"transform": transform, "strength": strength, "branches": branch_count}
    coarse, fine = (
        reconstruct_latent(build_gaussian_model(prediction_type), latent, PROMPT, steps=step_count, **widgets)
        for step_count in (6, 30)
    )
    assert compute_max_error(fine, latent) < compute_max_error(coarse, latent) / 2
    assert compute_max_error(fine, latent) < 0.3


@given(st.sampled_from(PREDICTION_TYPES), st.integers(2, 200), st.floats(0.05, 1), st.sampled_from(SOLVERS))
def test_schedule_ascends_from_zero_to_strength_within_step_count(prediction_type, step_count, strength, solver):
    sigma_table = get_sigma_table(build_gaussian_model(prediction_type))
    sigmas = build_sigma_schedule(sigma_table, step_count, strength, solver)
    assert sigmas[0] == 0
    assert sigmas == sorted(set(sigmas))
    assert min(step_count, int(1000 * strength)) <= len(sigmas) - 1 <= step_count
    last_timestep = sigma_table.tolist().index(sigmas[-1])
    assert 900 * strength * (step_count - 1) / step_count <= last_timestep <= 1000 * strength + 1


@pytest.mark.parametrize("transform", TRANSFORMS[1:])
def test_transforms_depend_only_on_seed(transform):
    job, rng_state = build_gaussian_job() | {"transform": transform, "steps": 6}, torch.get_rng_state()
    trajectory = run_inversion(job).trajectory
    assert not torch.equal(run_inversion(job, seed=1).trajectory, trajectory)
    assert not torch.equal(run_inversion(job, transform="none").trajectory, trajectory)
    assert torch.equal(torch.get_rng_state(), rng_state)
    unbatched = run_inversion(job, latent={"samples": job["latent"]["samples"][1:]}).trajectory
    assert compute_max_error(unbatched, trajectory[:, 1:]) < 1e-4


def test_averaging_four_rotations_makes_inversion_rotation_equivariant():
    job = build_gaussian_job() | {"transform": "rotate", "steps": 4, "strength": 0.3}
    rotated_job = job | {"latent": {"samples": job["latent"]["samples"].rot90(1, (2, 3))}}

    def measure_equivariance_error(branch_count):
        expected = run_inversion(job, branches=branch_count).trajectory.rot90(1, (3, 4))
        return compute_max_error(run_inversion(rotated_job, branches=branch_count).trajectory, expected)

    assert measure_equivariance_error(4) < 1e-4
    assert measure_equivariance_error(1) > 0.01


def test_other_images_are_averaged_in_both_directions():
    job = build_gaussian_job(shape=(1, 3, 8, 8)) | {"steps": 30, "solver": "lookahead", "transform": "none"}
    source, others = job["latent"]["samples"], torch.randn(2, 3, 8, 8)
    trajectory = run_inversion(job, others={"samples": others}).trajectory
    # The Gaussian model is linear, so the mean velocity is the velocity of the mean latent.
    expected = run_inversion(job, latent={"samples": torch.cat([source, others]).mean(0, keepdim=True)}).trajectory
    assert compute_max_error(trajectory - trajectory[0], expected - expected[0]) < 1e-3
    reconstruction = sample_edited_latent(job, others={"samples": others}, cfg=1.0, preserve=0.0)
    assert compute_max_error(reconstruction, source) < 0.2


@parametrize_prediction_types
def test_sampler_pair_round_trips_on_a_stock_schedule(prediction_type):
    job = build_gaussian_job(prediction_type)
    model, latent = job["model"], job["latent"]
    stock_sigmas = calculate_sigmas(model.get_model_object("model_sampling"), "simple", 60)
    inverter, denoiser, sigmas = call_node(FreeInvSamplers, sigmas=stock_sigmas, transform="rotate")
    inverted = run_custom_sampler(model, inverter, sigmas, latent)
    assert inverted["samples"].isfinite().all()
    assert compute_max_error(inverted["samples"], latent["samples"]) > 10
    reconstruction = run_custom_sampler(model, denoiser, sigmas, inverted)
    assert compute_max_error(reconstruction["samples"], latent["samples"]) < 0.15


@parametrize_prediction_types
def test_stock_euler_sampler_continues_from_inverting_sampler(prediction_type):
    job = build_gaussian_job(prediction_type)
    model, expected = job["model"], sample_edited_latent(job, cfg=1.0, preserve=0.0, strength=0.6, transform="none")
    inversion_sigmas = torch.tensor(run_inversion(job, strength=0.6).sigmas)
    inverter, _, sigmas = call_node(FreeInvSamplers, sigmas=inversion_sigmas, transform="none")
    inverted = run_custom_sampler(model, inverter, sigmas, job["latent"])
    reconstruction = run_custom_sampler(model, sampler_object("euler"), sigmas, inverted)
    assert compute_max_error(reconstruction["samples"], expected) < 1e-3


def test_sampler_rejects_other_sigmas_added_noise_and_noise_mask():
    job = build_gaussian_job()
    inverter, _, sigmas = call_node(FreeInvSamplers, sigmas=torch.tensor([3.0, 1.0, 0.0]))
    masked_latent = call_node(stock.SetLatentNoiseMask, samples=job["latent"], mask=torch.ones(8, 12))
    for inputs, message in (
        ((sigmas[1:], job["latent"]), "same schedule"),
        ((sigmas, job["latent"], Noise_RandomNoise(0)), "Disable Noise"),
        ((sigmas, masked_latent), "noise mask"),
    ):
        with pytest.raises(ValueError, match=message):
            run_custom_sampler(job["model"], inverter, *inputs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"latent": {"samples": torch.full((1, 3, 8, 8), torch.nan)}}, "`latent` .*NaN"),
        ({"latent": {"samples": torch.ones(1, 16, 8, 8)}}, "3 channels. Encode it"),
        ({"others": {"samples": torch.ones(1, 3, 8, 8)}}, "Resize the other images"),
        ({"latent": {"samples": torch.ones(1, 3, 1, 1).expand(2000, 3, 64, 64)}, "steps": 200}, "maximum is 16 GB"),
    ],
)
def test_invalid_input_is_rejected_before_any_model_call(overrides, message):
    job = build_gaussian_job()
    job["model"].set_model_sampler_post_cfg_function(lambda _: pytest.fail("The model was called."))
    with pytest.raises(ValueError, match=message):
        run_inversion(job, **overrides)


def test_nonfinite_model_output_raises():
    job = build_gaussian_job()
    job["model"].set_model_sampler_post_cfg_function(lambda step: step["denoised"] * torch.inf)
    with pytest.raises(ValueError, match="NaN or infinite values at sigma"):
        run_inversion(job)
