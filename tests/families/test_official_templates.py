"""The fill on each editing family, compared with the stock nodes of its official template on the same weights."""

from dataclasses import replace

import nodes as stock
import pytest
import torch

from easel.families.family import detect_family
from easel.harness.calls import call_node, execute_node
from easel.harness.official_graphs import (
    OFFICIAL_TEMPLATES,
    apply_official_patches,
    compute_official_sigmas,
    encode_official_prompts,
    sample_with_euler,
)
from easel.nodes.fill.sampling import LeftRefillConditioning, LeftRefillSampler
from easel.nodes.ipm import IPMInitLatent

pytestmark = pytest.mark.parametrize("template_name", OFFICIAL_TEMPLATES)
# Ideogram's schedule starts at 0.99988, so that fraction of the initial latent remains.
MAX_ERROR, MIN_DEVIATION = 2e-4, 2e-3


@pytest.fixture
def template(template_name):
    return OFFICIAL_TEMPLATES[template_name]


@pytest.fixture
def widgets(template):
    return {"scheduler": template.easel_scheduler}


@pytest.fixture
def short_template(template):
    """The template with 2 steps, unless its sigmas are fixed."""
    return template if template.scheduler == "ManualSigmas" else template._replace(steps=2)


@pytest.fixture
def run_stock_graph(name, checkpoint, image, short_template):
    def sample(prompts, latent, template=short_template):
        model = apply_official_patches(name, checkpoint.model)
        sigmas = compute_official_sigmas(template, model, *image.shape[1:3])
        return sample_with_euler(model, prompts, latent, template.cfg, sigmas)

    return sample


@pytest.fixture
def run_sampler(name, widgets, short_template):
    def sample(job, **settings):
        job = job | {"model": apply_official_patches(name, job["model"])}
        return call_node(LeftRefillSampler, **job, **widgets, **settings, steps=short_template.steps)["samples"]

    return sample


def compute_max_error(result, expected):
    return float((result - expected).abs().max())


def test_automatic_settings_are_the_templates(template, widgets, build_job, image, record_passes):
    job = build_job()
    model, passes = record_passes(job["model"])
    report = execute_node(LeftRefillSampler, **job | {"model": model}, **widgets).args[1]
    assert passes[0]["options"]["sample_sigmas"].equal(compute_official_sigmas(template, model, *image.shape[1:3]))
    family_name = detect_family(model.model.diffusion_model).name
    assert report.startswith(
        f"{family_name}: steps {template.steps} (auto), cfg {template.cfg:g} (auto), sampler_name euler"
    )


def test_fully_masked_fill_equals_the_unmodified_template(
    name, checkpoint, image, mask, build_job, short_template, run_stock_graph, run_sampler
):
    result = run_sampler(build_job(hole=torch.ones_like(mask), reference=None))
    *prompts, latent = encode_official_prompts(name, checkpoint, [image])
    assert compute_max_error(result, run_stock_graph(prompts, latent)) < MAX_ERROR

    other_image_prompts = encode_official_prompts(name, checkpoint, [1 - image])[:2]
    other_text_prompts = encode_official_prompts(name, replace(checkpoint, text="another"), [image])[:2]
    incorrect_results = {
        "image": run_stock_graph(other_image_prompts, latent),
        "text": run_stock_graph(other_text_prompts, latent),
        "schedule": run_stock_graph(prompts, latent, short_template._replace(scheduler="linear_quadratic")),
    }
    assert not [key for key, value in incorrect_results.items() if compute_max_error(result, value) < MIN_DEVIATION]


def test_fill_equals_the_template_with_a_noise_mask(
    name, checkpoint, image, mask, build_job, run_stock_graph, run_sampler
):
    """Fibo 2's node would enlarge two images to a megapixel each, so it gets only the reference."""
    images, show = ([0.5 * image], "references") if name == "fibo2" else ([image, 0.5 * image], "target and references")
    job, (*prompts, _) = build_job(), encode_official_prompts(name, checkpoint, images)
    latent = call_node(stock.VAEEncode, vae=checkpoint.vae, pixels=image)
    expected = run_stock_graph(prompts, call_node(stock.SetLatentNoiseMask, samples=latent, mask=mask))
    assert compute_max_error(run_sampler(job, show=show), expected) < MAX_ERROR
    assert compute_max_error(run_sampler(build_job(reference=0.5 + 0.5 * image), show=show), expected) > MIN_DEVIATION


def test_prompts_from_the_familys_node_are_sampled_as_they_are(
    name, checkpoint, image, build_job, run_stock_graph, run_sampler
):
    *prompts, _ = encode_official_prompts(name, checkpoint, [0.5 * image])
    # Easel appends the references to the prompts of Set Reference Multi Latent, which is not specific to a family.
    reference = None if name.startswith(("flux3", "ideogram")) else 0.5 * image
    job = build_job(reference=reference) | {"positive": prompts[0], "negative": prompts[1], "show": "references"}
    latent = call_node(LeftRefillConditioning, **job)[3]
    assert compute_max_error(run_sampler(job), run_stock_graph(prompts, latent)) < MAX_ERROR


def test_ipm_continues_the_templates_schedule(template, widgets, build_job, image, mask, record_passes):
    job = build_job()
    model, passes = record_passes(job["model"])
    inputs = {key: job[key] for key in ("vae", "positive", "negative")} | {"image": image, "mask": mask}
    _, _, _, sigmas, _, _, guider, _ = call_node(IPMInitLatent, model=model, **inputs, **widgets)
    expected = compute_official_sigmas(template, model, *image.shape[1:3])
    assert sigmas.equal(expected[-len(sigmas) :])
    assert len(sigmas) - 1 == pytest.approx(0.55 * template.steps, abs=1)
    assert guider.cfg == template.cfg
    if template.steps <= 8:  # a distilled model's draft stays on its sigmas
        assert {forward_pass["sigma"] for forward_pass in passes} < set(expected.tolist())
