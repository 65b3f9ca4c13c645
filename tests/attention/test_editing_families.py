"""Value injection and the attention map on the editing families that need a recent ComfyUI."""

import pytest
import torch

from easel.families.conditioning import encode_text
from easel.harness.calls import call_node
from easel.harness.editing import sample_edited_latent
from easel.harness.editing_models import EDITING_MODELS, build_editing_checkpoint, get_skip_reason
from easel.nodes.fill.sampling import LeftRefillAttention, LeftRefillSampler

IMAGES = torch.rand(3, 64, 64, 3, generator=torch.Generator().manual_seed(0))
MASK = torch.nn.functional.pad(torch.ones(1, 16, 16), (24, 24, 24, 24))


@pytest.fixture(scope="module", params=EDITING_MODELS)
def checkpoint(request):
    if reason := get_skip_reason(request.param):
        pytest.skip(reason)
    return build_editing_checkpoint(request.param)


@pytest.fixture
def edit_latent(checkpoint):
    def run_edit(text, editor):
        prompts = {"source": "a cat", "positive": text, "negative": ""}
        inputs = {name: encode_text(checkpoint.clip, prompt) for name, prompt in prompts.items()}
        inputs |= {"model": checkpoint.model, "latent": {"samples": checkpoint.vae.encode(IMAGES[:1])}}
        return sample_edited_latent(inputs, steps=6, editor=editor, preserve=0.0, cfg=1.0)

    return run_edit


def test_value_injection_changes_the_edit(edit_latent):
    assert not torch.allclose(edit_latent("a dog", "value_injection"), edit_latent("a dog", "none"), atol=1e-5)


def test_attention_map_has_one_panel_per_reference_and_keeps_the_result(checkpoint):
    job = checkpoint.build_fill_job(IMAGES[:1], MASK, IMAGES[1:], zoom=False) | {"steps": 6, "show": "references"}
    latent, overall, steps = call_node(LeftRefillAttention, **job)
    assert torch.equal(latent["samples"], call_node(LeftRefillSampler, **job)["samples"])
    assert overall.shape == (1, 64, 2 * 64, 3)
    assert len(steps) == 6
    assert (overall[..., 0] - overall[..., 2]).max() > 0.1  # red, which only the heatmap adds to the gray panels
