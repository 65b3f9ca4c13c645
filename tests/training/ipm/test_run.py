"""Training, resuming and saving an IPM policy."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import comfy.model_management
import folder_paths
import pytest
import torch

from easel.harness.calls import Checkpoint, call_node
from easel.harness.outpainting import run_ipm_training
from easel.harness.random_models import build_random_model, build_random_vae
from easel.nodes.train.ipm import POLICY_DIRECTORY_NAME, LoadIPMPolicy, SaveIPMPolicy
from easel.samplers.ipm.policy import InputSpace, Policy, save_policy
from easel.training import loop

FAST_SETTINGS = {"size": 64, "steps": 4}


class SimulatedCrash(BaseException):
    """Bypasses the training loop's exception handlers, as a killed process would."""


@contextmanager
def hook_forward_passes(checkpoint, callback):
    """Call `callback` before each forward pass. A model patch would change the run's fingerprint."""
    with checkpoint.model.model.diffusion_model.register_forward_pre_hook(lambda *_: callback()):
        yield


@pytest.mark.parametrize(
    ("exception", "interval_seconds"), [(SimulatedCrash, 0), (comfy.model_management.InterruptProcessingException, 999)]
)
def test_interrupted_run_resumes_to_identical_weights(
    miniature, single_image_directory, output_directory, flatten_weights, monkeypatch, exception, interval_seconds
):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", interval_seconds)
    monkeypatch.setattr(loop, "MAX_SAVE_TIME_FRACTION", float("inf"))  # or a slow disk would lengthen the interval
    comfy.model_management.unload_all_models()  # an earlier test may have left its LoRA in the weights
    initial_weights, passes = flatten_weights(miniature.model.model), []
    with hook_forward_passes(miniature, lambda: passes.append(1)):
        expected_policy, expected_plot, _ = run_ipm_training(miniature, single_image_directory, **FAST_SETTINGS)
    shutil.rmtree(output_directory)

    def raise_in_third_step():
        passes.pop()
        if len(passes) == 15:
            raise exception

    with pytest.raises(exception), hook_forward_passes(miniature, raise_in_third_step):
        run_ipm_training(miniature, single_image_directory, **FAST_SETTINGS)
    passes.clear()
    with hook_forward_passes(miniature, lambda: passes.append(1)):
        policy, plot, report = run_ipm_training(miniature, single_image_directory, **FAST_SETTINGS)
    assert "Resumed after step 2 of 4" in report
    assert len(passes) == 20, "two steps of K = 10 passes remained"
    assert torch.equal(flatten_weights(policy), flatten_weights(expected_policy))
    assert torch.equal(plot, expected_plot)
    assert torch.equal(flatten_weights(miniature.model.model), initial_weights)
    assert all(parameter.grad is None for parameter in miniature.model.model.parameters())


def test_changed_setting_model_or_caption_starts_a_new_run(
    miniature, multi_view, single_image_directory, flatten_weights
):
    settings = FAST_SETTINGS | {"steps": 2, "reward": 0.0}
    results = [
        run_ipm_training(miniature, single_image_directory, **settings | overrides)
        for overrides in ({}, {"seed": 1}, {"start": 0.6}, {"reward": 1.0})
    ]
    results.append(run_ipm_training(multi_view, single_image_directory, **settings))
    for _ in range(2):
        patched_model = miniature.model.clone()
        patched_model.add_patches({"diffusion_model.out.2.weight": (0.01 * torch.randn(4, 64, 3, 3),)})
        results.append(run_ipm_training(replace(miniature, model=patched_model), single_image_directory, **settings))
    (single_image_directory / "scene0.txt").write_text("a green cone")
    results.append(run_ipm_training(miniature, single_image_directory, **settings))
    assert len({float(flatten_weights(policy).sum()) for policy, _, _ in results}) == len(results)


def test_training_reduces_the_loss_without_advancing_the_global_rng(
    miniature, single_image_directory, output_directory
):
    rng_state = torch.get_rng_state()
    run_ipm_training(miniature, single_image_directory, steps=50, reward=0.0, learning_rate=5e-3)
    losses = loop.CHECKPOINT_FORMAT.read(next(output_directory.rglob("checkpoint*")))[0]["losses"]
    assert losses[-10:].mean() < 0.8 * losses[:10].mean()
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(("family", "inpainting"), [("sdxl", False), ("flux", True)])
def test_sdxl_and_flux_train_a_finite_policy(clips, single_image_directory, flatten_weights, family, inpainting):
    checkpoint = Checkpoint(build_random_model(family, inpainting), clips[family], build_random_vae(family))
    policy, _, _ = run_ipm_training(checkpoint, single_image_directory, size=64, steps=1)
    assert str(policy.space).lower().startswith(family)
    assert flatten_weights(policy).isfinite().all()


def test_unreadable_image_is_rejected_before_any_forward_pass(miniature, image_directory):
    (image_directory / "scene2.png").write_bytes(b"not an image")
    with pytest.raises(ValueError, match="scene2.png cannot be read"), hook_forward_passes(miniature, pytest.fail):
        run_ipm_training(miniature, image_directory, **FAST_SETTINGS)


@pytest.fixture
def policy_directory(tmp_path, monkeypatch):
    directory = tmp_path / "policies"
    monkeypatch.setitem(folder_paths.folder_names_and_paths, POLICY_DIRECTORY_NAME, ([str(directory)], set()))
    return directory


@pytest.fixture
def policies():
    return [Policy(InputSpace(8, "SD15"), 4) for _ in range(2)]


def test_saving_sanitizes_the_name_and_never_overwrites(policy_directory, policies, flatten_weights):
    for policy in policies:
        call_node(SaveIPMPolicy, policy=policy, name="../café: mugs")
    filenames = sorted(path.name for path in policy_directory.iterdir())
    assert filenames == ["_café_ mugs_001.safetensors", "_café_ mugs_002.safetensors"]
    assert torch.equal(flatten_weights(call_node(LoadIPMPolicy, name=filenames[0])), flatten_weights(policies[0]))


def test_loader_fingerprint_detects_a_replaced_file_with_the_same_mtime(policy_directory, policies):
    call_node(SaveIPMPolicy, policy=policies[0], name="policy")
    (path,) = policy_directory.iterdir()
    initial_fingerprint, stat = LoadIPMPolicy.fingerprint_inputs(name=path.name), path.stat()
    save_policy(policies[1], path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert LoadIPMPolicy.fingerprint_inputs(name=path.name) != initial_fingerprint
