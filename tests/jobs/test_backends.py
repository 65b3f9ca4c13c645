"""Every job in half precision, with unbatched prompts, and on each attention backend that runs on a CPU."""

import comfy.ldm.modules.attention
import pytest
import torch

from easel.harness.miniature import loading
from easel.harness.parity import compute_relative_error


def test_float16_unet_approximates_float32(job_runner):
    result = job_runner(loading.load_model(multi_view=True, dtype=torch.float16))
    assert 0 < compute_relative_error(result, job_runner.baseline) < 0.02


def test_unbatched_prompts_match_batched_prompts(job_runner, multi_view, monkeypatch):
    model, prompt_batches = multi_view.model.clone(), set()
    model.set_model_input_block_patch(
        lambda hidden, options: prompt_batches.add(tuple(options["cond_or_uncond"])) or hidden
    )
    monkeypatch.setattr(model.model, "memory_required", lambda *_, **__: 1e15)  # simulates insufficient GPU memory
    assert compute_relative_error(job_runner(model), job_runner.baseline) < 1e-3
    assert prompt_batches == {(0,), (1,)}


@pytest.mark.parametrize("backend_name", ["attention_basic", "attention_sub_quad", "attention_split"])
def test_attention_backend_matches_pytorch_attention(job_runner, monkeypatch, backend_name):
    backend, call_count = getattr(comfy.ldm.modules.attention, backend_name), 0

    def call_backend(*args, **kwargs):
        nonlocal call_count
        call_count += 1
        return backend(*args, **kwargs)

    for attribute in ("optimized_attention", "optimized_attention_masked"):
        monkeypatch.setattr(comfy.ldm.modules.attention, attribute, call_backend)
    assert compute_relative_error(job_runner(), job_runner.baseline) < 1e-3
    assert call_count > 0
