"""Inversion and editing on narrow diffusion transformers with random weights."""

import functools

import pytest
import torch
from comfy_extras.nodes_edit_model import ReferenceLatent
from comfy_extras.nodes_flux import Flux2Scheduler

from easel.families.conditioning import encode_text
from easel.harness.calls import call_node
from easel.harness.editing import reconstruct_latent, run_inversion, sample_edited_latent, sample_latent_and_region
from easel.harness.instruction_models import build_random_checkpoint

REFERENCE_FAMILIES = ["klein", "flux2", "kontext", "qwen"]  # those that take reference latents
PROMPT_TEXTS = {"source": "a cat", "positive": "a black dog", "negative": ""}
parametrize_families = pytest.mark.parametrize("family", [*REFERENCE_FAMILIES, "z_image"])


@functools.cache
def get_job(family):
    """Return an edit job on a 5x7 latent, whose odd dimensions the networks pad to whole patches."""
    model, clip, vae = build_random_checkpoint(family)
    for name, weight in model.model.named_parameters():
        if "stream_modulation" in name:  # with random weights, Flux.2's gates scale its attention to almost 0
            weight.data *= 30
    image = torch.rand(1, 5 * vae.pixels_per_latent, 7 * vae.pixels_per_latent, 3)
    samples = vae.encode(image).normal_(generator=torch.manual_seed(0))
    prompts = {name: encode_text(clip, text) for name, text in PROMPT_TEXTS.items()}
    return {"model": model, "latent": {"samples": samples}, "steps": 3, "cfg": 2.0, "editor": "none"} | prompts


def add_reference_latent(job, samples):
    return job | {
        name: call_node(ReferenceLatent, conditioning=job[name], latent={"samples": samples}) for name in PROMPT_TEXTS
    }


def build_referenced_job(family):
    """Return `family`'s job, with the source as its reference latent if `family` takes one."""
    job = get_job(family)
    return add_reference_latent(job, job["latent"]["samples"]) if family in REFERENCE_FAMILIES else job


@parametrize_families
def test_value_injection_changes_only_masked_latent_pixels(family):
    job, mask = build_referenced_job(family), torch.zeros(1, 5, 7)
    mask[..., :3] = 1
    baseline, region = sample_latent_and_region(job, editor="none", mask=mask)
    result = sample_edited_latent(job, editor="value_injection", mask=mask)
    change = (result - job["latent"]["samples"]).abs()
    assert region.shape == mask.shape
    assert change[..., 3:].max() < 1e-5
    assert change[..., :3].max() > 1e-3
    assert not torch.allclose(result, baseline["samples"], atol=1e-5)


@parametrize_families
def test_identity_edit_reconstructs_source(family):
    job = build_referenced_job(family)
    result = sample_edited_latent(job, positive=job["source"], editor="value_injection")
    assert torch.allclose(result, job["latent"]["samples"], atol=1e-5)


@parametrize_families
def test_plug_and_play_is_rejected(family):
    with pytest.raises(ValueError, match=r"Plug-and-Play requires a U-Net.*`value_injection` or `none`"):
        sample_edited_latent(build_referenced_job(family), editor="plug_and_play")


@pytest.mark.parametrize("family", ["klein", "kontext", "qwen", "z_image"])
def test_reconstruction_converges_under_mixed_transforms(family):
    job = get_job(family)
    source = job["latent"]["samples"]
    job = add_reference_latent(job, source[..., :4, :6]) if family in REFERENCE_FAMILIES else job
    coarse_error, fine_error = (
        (reconstruct_latent(job["model"], source, job["source"], steps=step_count, transform="mixed") - source).std()
        for step_count in (3, 12)
    )
    assert fine_error < 0.2 * source.std()
    assert fine_error < 0.5 * coarse_error


@pytest.mark.parametrize("family", REFERENCE_FAMILIES)
def test_reference_latent_affects_inversion(family):
    job = get_job(family)
    first, second = (
        run_inversion(add_reference_latent(job, sign * job["latent"]["samples"])).trajectory for sign in (1, -1)
    )
    assert not torch.allclose(first, second, atol=1e-4)


@pytest.mark.parametrize(("strength", "scheduler_step_count"), [(1.0, 3), (0.5, 6)])
def test_flux2_inversion_uses_flux2_scheduler(strength, scheduler_step_count):
    job = get_job("klein")
    expected = call_node(Flux2Scheduler, steps=scheduler_step_count, width=112, height=80)[-job["steps"] - 1 :]
    assert run_inversion(job, strength=strength).sigmas[::-1] == expected.tolist()
