"""Training from the command line."""

import os
import subprocess
import sys

import pytest
import torch

from easel import COMFYUI_DIR, ROOT
from easel.harness.token_training import build_training_command, train_tokens
from easel.training import loop


@pytest.mark.usefixtures("embeddings")
def test_two_processes_match_one_process_with_twice_the_batch(miniature, turntable_directory, output_directory):
    command_output = output_directory / "distributed"
    options = ["--task=novel views", "--views=2", "--panel-size=64", "--train=tokens and LoRA", "--steps=2"]
    command = build_training_command(
        turntable_directory, command_output, *options, "--batch=2", "--learning-rate=1e-3", process_count=2
    )
    report = subprocess.run(**command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "Used 3 scenes: 12 pictures" in report
    assert "Began at step 1" in report
    assert f"Saved {command_output}" in report
    assert [len(list((command_output / name).iterdir())) for name in ("embeddings", "loras")] == [1, 1]
    (checkpoint_path,) = command_output.rglob("leftrefill-*")

    scene_settings = {"task": "novel views", "views": 2, "panel_size": 64}
    train_tokens(miniature, "toys", scene_settings, train="tokens and LoRA", steps=2, batch=4, learning_rate=1e-3)
    distributed, _ = loop.CHECKPOINT_FORMAT.read(checkpoint_path)
    single, _ = loop.CHECKPOINT_FORMAT.read(output_directory / "easel-training" / checkpoint_path.name)
    # Adam's first moments are linear in the gradients, so they expose a wrong reduction or a missing shard.
    for suffix in ("losses", "exp_avg", ".up"):
        keys = [key for key in single if key.endswith(suffix)]
        actual, expected = (torch.cat([tensors[key].flatten() for key in keys]) for tensors in (distributed, single))
        assert (actual - expected).norm() < 1e-3 * expected.norm(), suffix


def test_script_reports_an_empty_dataset_without_a_traceback(tmp_path):
    command = [sys.executable, ROOT / "train.py", "model.safetensors", tmp_path, tmp_path / "out"]
    result = subprocess.run(command, env=os.environ | {"COMFYUI_DIR": str(COMFYUI_DIR)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "has 0 scenes" in result.stderr
    assert "Traceback" not in result.stderr
