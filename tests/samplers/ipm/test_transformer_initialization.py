"""IPM on Flux.2, Kontext, Qwen-Image and Z-Image."""

import pytest
import torch
from comfy_extras.nodes_custom_sampler import BasicScheduler, SamplerCustomAdvanced
from comfy_extras.nodes_flux import Flux2Scheduler

from easel.harness.calls import Checkpoint, call_node
from easel.harness.instruction_models import build_random_checkpoint
from easel.harness.outpainting import build_outpainting_job, sample_with_ipm
from easel.nodes.ipm import IPMInitLatent

HEIGHT, WIDTH, STEPS = 64, 96, 4


@pytest.fixture(scope="module", params=["klein", "kontext", "qwen", "z_image"])
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def job(model_name):
    torch.manual_seed(0)
    canvas, mask = torch.rand(2, HEIGHT, WIDTH, 3), torch.ones(2, HEIGHT, WIDTH)
    mask[:, 16:48, 32:64] = 0
    checkpoint = Checkpoint(*build_random_checkpoint(model_name))
    return build_outpainting_job(checkpoint, canvas, mask, "a toy") | {"steps": STEPS, "cfg": 1.0}


@pytest.fixture(scope="module")
def outputs(job):
    """The outputs of IPM Init Latent at `hybrid` 0, by name."""
    names = "positive", "negative", "noise", "sigmas", "latent", "preview", "guider", "sampler"
    return dict(zip(names, call_node(IPMInitLatent, **job, hybrid=0.0), strict=True))


@pytest.fixture(scope="module")
def full_sigmas(model_name, job):
    if model_name == "klein":
        return call_node(Flux2Scheduler, steps=STEPS, width=WIDTH, height=HEIGHT)
    return call_node(BasicScheduler, model=job["model"], scheduler="simple", steps=STEPS)


@pytest.fixture(scope="module")
def baseline(job, outputs, full_sigmas):
    """The result of standard outpainting over the full schedule."""
    inputs = {name: outputs[name] for name in ("noise", "guider", "sampler")}
    latent = outputs["latent"] | {"samples": job["vae"].encode(job["image"])}
    return call_node(SamplerCustomAdvanced, **inputs, latent_image=latent, sigmas=full_sigmas)[0]["samples"]


def test_sigmas_are_a_proper_suffix_of_the_family_schedule(outputs, full_sigmas):
    sigmas = outputs["sigmas"]
    assert len(sigmas) <= STEPS
    assert sigmas.equal(full_sigmas[-len(sigmas) :])


def test_preview_has_the_canvas_shape(job, outputs):
    assert outputs["preview"].shape == job["image"].shape


def test_hybrid_0_equals_standard_sampling(job, baseline):
    assert torch.allclose(sample_with_ipm(job, hybrid=0.0), baseline, atol=1e-3)


def test_each_composition_source_changes_only_the_background(job, outputs, baseline, policy_factory):
    subject_latent, subject_mask = job["vae"].encode(job["image"]), 1 - outputs["latent"]["noise_mask"]
    for source in ({}, {"backdrop": torch.rand(1, 30, 50, 3)}, {"policy": policy_factory(job)}):
        result = sample_with_ipm(job, **source)
        assert (result - baseline).abs().max() > 0.01
        assert ((result - subject_latent) * subject_mask).abs().max() < 1e-4
