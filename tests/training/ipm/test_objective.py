"""The IPM training objective: example targets, the regression loss and the growth loss."""

import comfy.sample
import comfy.samplers
import pytest
import torch

from easel.harness.outpainting import run_ipm_training, write_training_dataset
from easel.harness.token_training import redirect_comfyui_directories
from easel.samplers.ipm.composition import apply_low_pass, extrapolate_latent
from easel.samplers.ipm.outpainting import Outpainting
from easel.samplers.ipm.policy import Policy
from easel.training.ipm.examples import INVERSION_STEPS, ExampleCache, get_ascending_sigmas
from easel.training.ipm.run import compute_growth_loss
from easel.training.loop import TrainingRun

REWARD_WEIGHT = 3.0


def record_calls(monkeypatch, cls, method_name):
    """Return a list that receives (*arguments, result) at each call of the method."""
    calls, method = [], getattr(cls, method_name)
    monkeypatch.setattr(cls, method_name, lambda *args: calls.append((*args, result := method(*args))) or result)
    return calls


@pytest.fixture(scope="module")
def step_trace(miniature, tmp_path_factory):
    """The recorded calls, loss terms and reward gradient of one step of Train IPM."""
    base_directory, trace = tmp_path_factory.mktemp("ipm"), {}

    def record_losses(run, compute_losses):
        trace["losses"] = list(compute_losses(torch.Generator().manual_seed(0)))
        trace["reward_gradient"] = torch.autograd.grad(trace["losses"][-1], trace["predict_composition"][-1][-1])[0]
        run.losses.append(0.0)

    with pytest.MonkeyPatch.context() as monkeypatch, redirect_comfyui_directories(base_directory):
        for cls, method_name in (
            (ExampleCache, "invert_latent"),
            (ExampleCache, "load_example"),
            (Policy, "predict_composition"),
            (Outpainting, "sample_interval"),
        ):
            trace[method_name] = record_calls(monkeypatch, cls, method_name)
        monkeypatch.setattr(TrainingRun, "train", record_losses)
        directory = write_training_dataset(base_directory / "input" / "scenes", 1)
        run_ipm_training(miniature, directory, size=128, steps=1, reward=REWARD_WEIGHT)
    return trace


@pytest.fixture
def subject_alpha():
    """A 4x4 subject at the center of a 16x16 latent."""
    alpha = torch.zeros(1, 1, 16, 16)
    alpha[..., 6:10, 6:10] = 1
    return alpha


def test_growth_loss_and_gradient_match_the_closed_form(subject_alpha):
    background, to_subject = torch.ones(1, 4, 16, 16), torch.tensor([3.0, -4, 0, 0])
    subject = background + subject_alpha * to_subject.view(1, 4, 1, 1)
    sample = subject.clone()
    sample[0, :, 7, 10] += 0.75 * to_subject
    loss = compute_growth_loss(sample.requires_grad_(), subject, background, subject_alpha)
    # The tolerance is a quarter of the distance, and the margin is three latent pixels wide.
    excess, margin_area, channel_count = (0.75 - 0.25) * 5, 10 * 10 - 4 * 4, 4
    assert loss.item() == pytest.approx(4 * excess**2 / margin_area / channel_count, rel=1e-3)
    expected = torch.zeros_like(sample)
    expected[0, :, 7, 10] = 4 * 2 * excess / margin_area / channel_count * to_subject / 5
    assert torch.allclose(torch.autograd.grad(loss, sample)[0], expected, atol=1e-4)


def test_growth_loss_penalizes_only_subject_color_in_the_margin(subject_alpha):
    background, color = torch.zeros(1, 4, 16, 16), torch.tensor([2.0, 0, 0, 0])
    subject = subject_alpha * color.view(1, 4, 1, 1)

    def compute_loss(column, value):
        sample = subject.clone()
        sample[0, :, 7, column] = value
        return compute_growth_loss(sample, subject, background, subject_alpha)

    assert compute_loss(10, color) > 0
    assert compute_loss(10, -color) == 0
    assert compute_loss(10, color.roll(1)) == 0
    assert compute_loss(15, color) == 0


def test_reward_is_the_weighted_growth_loss_with_a_straight_through_gradient(step_trace):
    example, sample = step_trace["load_example"][-1][-1], step_trace["sample_interval"][-1][-1].clone().requires_grad_()
    expected = REWARD_WEIGHT * compute_growth_loss(
        sample, example.scene.subject_latent, example.background, example.scene.subject_alpha
    )
    assert expected > 0
    assert step_trace["losses"][-1].item() == pytest.approx(expected.item(), rel=1e-4)
    expected_gradient = torch.autograd.grad(expected, sample)[0]
    assert (step_trace["reward_gradient"] - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


def test_regression_loss_is_the_batch_mean_squared_error_outside_the_subject(step_trace):
    calls = zip(step_trace["load_example"], step_trace["predict_composition"][:-1], strict=True)
    errors = [
        (composition - example.target).square() * (1 - example.scene.subject_alpha)
        for (*_, example), (*_, composition) in calls
    ]
    assert sum(step_trace["losses"][:-1]).item() == pytest.approx(torch.cat(errors).mean().item(), rel=1e-4)


def test_inverted_latent_denoises_to_the_clean_latent(step_trace):
    cache, scene, clean, inverted = step_trace["invert_latent"][0]
    sigmas = torch.cat([get_ascending_sigmas(scene.model, cache.sigma, INVERSION_STEPS).flip(0), torch.zeros(1)])
    euler, start = comfy.samplers.sampler_object("euler"), scene.to_vae_space(inverted)
    with torch.inference_mode():
        denoised = comfy.sample.sample_custom(
            scene.model, 0 * start, 1.0, euler, sigmas, *scene.inpainting_prompts, start
        )
    assert (scene.to_model_space(denoised) - clean).norm() < 0.2 * (inverted - clean).norm()


def test_example_stores_the_low_passed_inverted_latent_and_the_clean_background(step_trace):
    _, scene, clean, inverted = step_trace["invert_latent"][0]
    examples = (example for *_, example in step_trace["load_example"])
    example = next(example for example in examples if example.scene.subject_alpha.equal(scene.subject_alpha))
    # Latent pixels adjacent to the subject contain some of its color, so they are extrapolated too.
    valid_mask = 1 - torch.nn.functional.max_pool2d((scene.subject_alpha > 0).float(), 3, 1, 1)
    assert torch.allclose(example.target, apply_low_pass(extrapolate_latent(inverted, valid_mask)), atol=1e-5)
    assert torch.allclose(example.background * valid_mask, clean * valid_mask, atol=1e-5)
