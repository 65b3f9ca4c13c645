"""On a model with no family, each node gives the stock nodes' result or raises an error that names the alternative."""

from dataclasses import replace
from functools import cache

import nodes as stock
import pytest
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingSD3

from easel.families.family import UNKNOWN, detect_family
from easel.harness.calls import call_node, execute_node
from easel.harness.editing import sample_edited_latent
from easel.harness.instruction_models import NoiseTextEncoder
from easel.harness.outpainting import build_outpainting_job, run_ipm_training, sample_with_ipm, write_training_dataset
from easel.harness.random_models import build_random_vae
from easel.harness.token_training import redirect_comfyui_directories
from easel.harness.unknown_models import UNKNOWN_MODELS
from easel.nodes.edit.inversion import FreeInvInvert
from easel.nodes.fill.sampling import LeftRefillAttention, LeftRefillConditioning, LeftRefillSampler
from easel.nodes.ipm import IPMInitLatent
from easel.nodes.patches import BlockCausalAttention, FastSampling
from easel.nodes.train.ipm import TrainIPM
from easel.nodes.train.leftrefill import TrainLeftRefill
from easel.nodes.views import NovelViews
from easel.training.leftrefill.tasks import SceneDataset

WRAPPING_HINT_PATTERN = "Stitch Canvas's `crop`.*Crop Right.*Paste Edit"
IMAGE = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))
MASK = torch.nn.functional.pad(torch.ones(1, 32, 32), (16, 16, 16, 16))


@cache
def get_checkpoint(name):
    return UNKNOWN_MODELS[name].build_checkpoint()


def parametrize_models(*names, excluded=()):
    cases = [
        pytest.param(
            name,
            marks=pytest.mark.skipif(
                not UNKNOWN_MODELS[name].is_supported_by_host, reason=f"this ComfyUI has no {name}"
            ),
        )
        for name in names or UNKNOWN_MODELS
        if name not in excluded
    ]
    return pytest.mark.parametrize("name", cases)


def build_fill_job(name, reference=None):
    return get_checkpoint(name).build_fill_job(IMAGE, MASK, reference, zoom=False, grow=0, blend=0)


def build_outpainting_inputs(name):
    job = build_fill_job(name)
    return {key: job[key] for key in ("model", "vae", "positive", "negative")} | {"image": IMAGE, "mask": MASK}


def build_edit_inputs(name):
    job = build_fill_job(name)
    inputs = {key: job[key] for key in ("model", "positive", "negative")}
    return inputs | {"source": job["negative"], "latent": {"samples": job["vae"].encode(IMAGE)}, "steps": 2}


@parametrize_models()
def test_model_matches_no_family(name):
    assert detect_family(get_checkpoint(name).model.model.diffusion_model) is UNKNOWN


@parametrize_models(excluded=["ideogram4"])
def test_fill_without_references_equals_ksampler_on_the_models_schedule(name):
    job, step_count = build_fill_job(name), 20
    model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **job)
    settings = {"steps": step_count, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    expected = call_node(
        stock.KSampler, model=model, positive=positive, negative=negative, latent_image=latent, **settings
    )
    result, report = execute_node(LeftRefillSampler, **job).args
    assert result["samples"].equal(expected["samples"])
    assert f"(unknown model, generic values): steps {step_count} (auto), cfg 1 (auto)" in report


@parametrize_models()
@pytest.mark.parametrize("node", [LeftRefillSampler, LeftRefillConditioning, LeftRefillAttention])
@pytest.mark.parametrize("show", ["auto", "references"])
def test_references_are_rejected(name, node, show):
    with pytest.raises(ValueError, match=WRAPPING_HINT_PATTERN):
        call_node(node, **build_fill_job(name, IMAGE), show=show)


@parametrize_models(excluded=["ideogram4"])
def test_explicit_canvas_mode_is_sampled(name):
    job = build_fill_job(name, IMAGE)
    samples = call_node(LeftRefillSampler, **job, show="canvas", steps=3, cfg=2.0, speed="fast")["samples"]
    assert samples.shape == job["vae"].encode(job["canvas"]).shape
    assert samples.isfinite().all()


@parametrize_models()
def test_attention_features_and_tokens_are_rejected(name, tmp_path):
    checkpoint = get_checkpoint(name)
    components = {"model": checkpoint.model, "clip": checkpoint.clip, "vae": checkpoint.vae}
    for node, inputs in [
        (BlockCausalAttention, {"model": checkpoint.model}),
        (LeftRefillAttention, build_fill_job(name, IMAGE) | {"show": "canvas"}),
        (NovelViews, components | {"reference": IMAGE}),
        (TrainLeftRefill, components | {"scenes": SceneDataset(tmp_path, "fill", 1, 64)}),
    ]:
        with pytest.raises(ValueError, match=WRAPPING_HINT_PATTERN):
            call_node(node, **inputs)


@parametrize_models("lumina2", "mage")
@pytest.mark.parametrize("editor", ["plug_and_play", "value_injection"])
def test_attention_editors_are_rejected(name, editor):
    with pytest.raises(ValueError, match=WRAPPING_HINT_PATTERN):
        sample_edited_latent(build_edit_inputs(name), editor=editor)


@parametrize_models(excluded=["ideogram4"])
def test_edit_changes_only_its_mask(name):
    inputs = build_edit_inputs(name)
    change = (sample_edited_latent(inputs, editor="none", preserve=0.0, mask=MASK) - inputs["latent"]["samples"]).abs()
    assert change[..., 0, :].max() < 1e-4
    assert change.max() > 1e-3


@parametrize_models(excluded=["ideogram4"])
def test_outpainting_preserves_the_subject(name):
    inputs = build_outpainting_inputs(name)
    first, second = (sample_with_ipm(inputs, steps=4, seed=seed) for seed in (0, 1))
    assert (first - second)[..., 0, :].abs().max() < 1e-4
    assert (first - second).abs().max() > 0.1


@parametrize_models("lumina2", "mage")
def test_fast_sampling_approximates_exact_sampling(name):
    job = build_fill_job(name)
    exact, fast = (
        call_node(LeftRefillSampler, **job | {"model": model})["samples"]
        for model in (job["model"], call_node(FastSampling, model=job["model"]))
    )
    assert 0 < (fast - exact).norm() < 0.1 * exact.norm()


@parametrize_models("ideogram4")
def test_inversion_is_rejected_without_a_continuous_schedule(name):
    inputs, checkpoint = build_edit_inputs(name), get_checkpoint(name)
    with pytest.raises(ValueError, match=WRAPPING_HINT_PATTERN):
        call_node(FreeInvInvert, **{key: inputs[key] for key in ("model", "latent", "source")})
    with pytest.raises(ValueError, match=WRAPPING_HINT_PATTERN):
        call_node(TrainIPM, model=checkpoint.model, clip=checkpoint.clip, vae=checkpoint.vae, pictures=None)


@parametrize_models("ideogram4")
def test_outpainting_is_rejected_without_a_continuous_schedule(name):
    with pytest.raises(ValueError, match=WRAPPING_HINT_PATTERN):
        call_node(IPMInitLatent, **build_outpainting_inputs(name))


@parametrize_models("ideogram4")
def test_model_without_a_schedule_is_rejected_until_a_node_sets_its_shift(name):
    job = build_fill_job(name)
    with pytest.raises(ValueError, match=f"does not carry its noise schedule.*{WRAPPING_HINT_PATTERN}"):
        call_node(LeftRefillSampler, **job)
    shifted = call_node(ModelSamplingSD3, model=job["model"], shift=3.0)
    assert call_node(LeftRefillSampler, **job | {"model": shifted}, steps=2)["samples"].isfinite().all()


@parametrize_models()
def test_prompt_of_another_context_dim_is_rejected(name):
    prompts = replace(get_checkpoint(name), clip=NoiseTextEncoder(1000)).encode_fill_prompts()
    with pytest.raises(ValueError, match="1000-wide text embeddings"):
        call_node(LeftRefillConditioning, **build_fill_job(name) | prompts)


def test_trained_policy_predicts_a_composition(clips, tmp_path):
    checkpoint = UNKNOWN_MODELS["lumina2"].build_checkpoint(cap_feat_dim=768)
    checkpoint = replace(checkpoint, clip=clips["sd15"], vae=build_random_vae("flux"))
    with redirect_comfyui_directories(tmp_path):
        policy, *_ = run_ipm_training(checkpoint, write_training_dataset(tmp_path / "images", 1), steps=1)
    job = build_outpainting_job(checkpoint, IMAGE, MASK, "a ball")
    assert sample_with_ipm(job, policy=policy, steps=3).isfinite().all()


def sample_with_stock_sampler(name, **settings):
    model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **build_fill_job(name))
    return call_node(stock.KSampler, model=model, positive=positive, negative=negative, latent_image=latent, **settings)


@parametrize_models("ideogram4")
def test_stock_scheduler_is_rejected_on_a_model_without_a_schedule(name):
    with pytest.raises(ValueError, match=f"does not carry its noise schedule.*{WRAPPING_HINT_PATTERN}"):
        sample_with_stock_sampler(name, steps=6, scheduler="simple")


@parametrize_models("mage")
def test_stock_schedule_that_starts_below_full_noise_is_rejected(name):
    with pytest.raises(ValueError, match="must start from (1|full noise)"):
        sample_with_stock_sampler(name, steps=50, scheduler="ddim_uniform")
