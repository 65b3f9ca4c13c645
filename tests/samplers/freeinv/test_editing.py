"""FreeInv KSampler: source preservation, masks, the inversion cache and input validation."""

import gc
import weakref

import comfy.model_management
import nodes as stock
import pytest
import torch
from comfy_extras.nodes_differential_diffusion import DifferentialDiffusion
from comfy_extras.nodes_pag import PerturbedAttentionGuidance
from comfy_extras.nodes_tomesd import TomePatchModel

from easel.harness.calls import Checkpoint, call_node
from easel.harness.editing import build_edit_job, run_inversion, sample_edited_latent, sample_latent_and_region
from easel.harness.gaussian import build_gaussian_model
from easel.harness.miniature import loading
from easel.harness.miniature.edits import make_held_out_edit
from easel.harness.random_models import build_random_model, build_random_vae
from easel.nodes.edit.editing import EditPrompts, FreeInvKSampler
from easel.nodes.patches import FastSampling
from easel.samplers.freeinv.transforms import TRANSFORMS
from easel.tests.samplers.freeinv.conftest import build_case_job, compute_max_error, record_batch_sizes

UNET_EDITORS = ["none", "prompt_to_prompt", "plug_and_play", "masactrl", "tokenflow"]
parametrize_editors = pytest.mark.parametrize("editor", UNET_EDITORS)


@pytest.fixture(scope="module")
def job(miniature):
    case = make_held_out_edit(0)
    return build_case_job(miniature, case, case.source_image[None, 32:96, 16:112]) | {"steps": 4}


def build_random_job(clips, family, image_shape, inpainting=False):
    checkpoint = Checkpoint(build_random_model(family, inpainting=inpainting), clips[family], build_random_vae(family))
    return build_edit_job(checkpoint, torch.rand(image_shape), "a cat", "a black dog")


def get_prompts(job):
    return {name: job[name] for name in ("positive", "negative")}


def measure_max_change(job, **settings):
    """Return the largest absolute difference between the edited latent and the source latent."""
    return compute_max_error(sample_edited_latent(job, **settings), (job | settings)["latent"]["samples"])


def build_identity_edit(job):
    """Return `job` with a copy of the source prompt as `positive`.

    `preserve` just below 1 makes the whole image editable, so only the source branch can reconstruct the source.
    """
    positive = [[prompt.clone(), dict(extras)] for prompt, extras in job["source"]]
    return job | {"positive": positive, "preserve": 1 - 1e-9}


@parametrize_editors
@pytest.mark.parametrize("cfg", [1.0, 30.0])
def test_identity_edit_reconstructs_source(job, editor, cfg):
    frames = {"samples": torch.cat([job["latent"]["samples"].roll(shift, 3) for shift in range(3)])}
    settings = {"latent": frames, "editor": editor, "cfg": cfg, "transform": "rotate"}
    assert measure_max_change(build_identity_edit(job), **settings) < 1e-4


def test_identical_prompts_give_empty_region_at_full_preserve(job):
    job = build_identity_edit(job) | {"preserve": 1.0}
    latent, region = sample_latent_and_region(job)
    assert not region.any()
    assert compute_max_error(latent["samples"], job["latent"]["samples"]) < 1e-5


def test_model_patch_takes_effect_with_identical_prompts_at_low_preserve(job):
    inputs = get_prompts(build_identity_edit(job)) | {"inversion": run_inversion(job), "preserve": 0.3}
    unpatched, patched = (
        call_node(FreeInvKSampler, model=model, **inputs)[0]["samples"]
        for model in (job["model"], call_node(PerturbedAttentionGuidance, model=job["model"]))
    )
    assert compute_max_error(patched, unpatched) > 0.1


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_source_branch_cancels_reconstruction_error_under_each_transform(job, transform):
    job = build_identity_edit(job) | {"editor": "none", "transform": transform, "solver": "ddim"}
    assert measure_max_change(job) < 1e-4
    assert measure_max_change(job, preserve=0.0) > 0.1


@parametrize_editors
def test_result_converges_to_source_as_prompts_converge(job, editor):
    ((source, extras),), edited = job["source"], job["positive"][0][0]
    changes = [
        measure_max_change(job, positive=[[torch.lerp(source, edited, weight), extras]], editor=editor, preserve=1.0)
        for weight in (1e-1, 1e-2, 1e-3)
    ]
    assert changes[0] > 4 * changes[1] > 16 * changes[2] > 0


@pytest.mark.parametrize(
    ("family", "editors"),
    [("sd15", UNET_EDITORS), ("sdxl", UNET_EDITORS), ("flux", ["none", "value_injection"]), ("sd3", ["none"])],
)
def test_editors_give_distinct_edits_and_exact_identity_edits_on_each_family(clips, family, editors):
    job = build_random_job(clips, family, (2, 40, 56, 3)) | {"steps": 3, "transform": "rotate"}
    results = [sample_edited_latent(job, editor=editor, transform="none") for editor in editors]
    assert len({float(latent.sum()) for latent in (*results, job["latent"]["samples"])}) == len(editors) + 1
    for editor in editors:
        assert measure_max_change(build_identity_edit(job), editor=editor) < 1e-4, editor


def test_flux_dev_defaults_to_cfg_one(clips):
    job = build_random_job(clips, "flux", (1, 40, 56, 3)) | {"steps": 2, "editor": "none"}
    default = sample_edited_latent(job)
    assert default.equal(sample_edited_latent(job, cfg=1.0))
    assert not default.equal(sample_edited_latent(job, cfg=4.0))


@pytest.mark.parametrize("preserve", [0.0, 1.0])
@pytest.mark.parametrize("socket", ["mask", "noise_mask"])
def test_latent_changes_only_inside_mask(job, preserve, socket):
    mask = torch.zeros(1, 64, 96)
    mask[:, 16:48, 24:64] = 1
    inputs = {"mask": mask} if socket == "mask" else {"latent": job["latent"] | {"noise_mask": mask[:, None]}}
    change = (sample_edited_latent(job, preserve=preserve, **inputs) - job["latent"]["samples"]).abs().amax(1)
    latent_mask = mask[:, ::8, ::8] > 0
    assert change[~latent_mask].max() < 1e-4
    assert change[latent_mask].quantile(0.5 if preserve else 0) > 1e-4


def test_preserve_restricts_region_inside_mask(job):
    mask = torch.ones(64, 96)
    _, automatic_region = sample_latent_and_region(job, preserve=1.0)
    assert 0 < automatic_region.mean() < 0.9
    assert sample_latent_and_region(job, mask=mask, preserve=1.0)[1].equal(automatic_region)
    assert (sample_latent_and_region(job, mask=mask, preserve=0.0)[1] == 1).all()


def test_mask_black_level_and_opacity_are_normalized(miniature, scene):
    job, mask = build_edit_job(miniature, scene[0], "a red ball", "a blue ball") | {"steps": 2}, scene[1]
    expected = sample_edited_latent(job, mask=mask)
    assert torch.equal(sample_edited_latent(job, mask=mask.clamp(min=1 / 255)), expected)
    assert torch.equal(sample_edited_latent(job, mask=0.7 * mask), expected)


def test_differential_diffusion_affects_soft_mask(job):
    job = job | {"mask": torch.full((64, 96), 0.3)}
    patched_change = measure_max_change(job, model=call_node(DifferentialDiffusion, model=job["model"]))
    assert patched_change > 0
    assert patched_change != measure_max_change(job)


@parametrize_editors
def test_unbatched_prompts_match_batched_prompts(job, editor, monkeypatch):
    expected = sample_edited_latent(job, editor=editor)
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda *_, **kwargs: (1, 1) if kwargs else 1)
    model, batch_sizes = record_batch_sizes(job["model"])
    assert torch.allclose(sample_edited_latent(job, model=model, editor=editor), expected, atol=5e-3)
    assert set(batch_sizes) == {1}


@parametrize_editors
def test_features_are_matched_by_call_index_and_area(job, editor):
    area_prompt = call_node(stock.ConditioningSetArea, conditioning=job["positive"], width=64, height=64)
    combined_prompt = job["source"] + area_prompt
    model = call_node(PerturbedAttentionGuidance, model=job["model"])  # makes a second model call in each step
    assert measure_max_change(build_identity_edit(job | {"source": combined_prompt}), model=model, editor=editor) < 1e-4
    assert measure_max_change(build_identity_edit(job), positive=combined_prompt, editor=editor) > 0.01


@pytest.mark.parametrize("editor", ["plug_and_play", "tokenflow"])
def test_source_split_into_timestep_ranges_matches_unsplit_source(job, editor):
    job = job | {"latent": {"samples": job["latent"]["samples"].repeat(2, 1, 1, 1)}, "editor": editor}
    early, late = (
        call_node(stock.ConditioningSetTimestepRange, conditioning=job["source"], start=start, end=start + 0.5)
        for start in (0, 0.5)
    )
    assert torch.allclose(sample_edited_latent(job, source=early + late), sample_edited_latent(job), atol=1e-3)


@parametrize_editors
def test_failed_edit_does_not_affect_stock_sampler(job, editor):
    def run_stock_sampler():
        inputs = get_prompts(job) | {"model": job["model"], "latent_image": job["latent"]}
        return call_node(stock.KSampler, **inputs, steps=2)["samples"]

    def fail_in_fourth_block(hidden, skip, options):
        if options["block"][1] == 3:
            raise RuntimeError("injected failure")
        return hidden, skip

    expected, failing_model = run_stock_sampler(), job["model"].clone()
    failing_model.set_model_output_block_patch(fail_in_fourth_block)
    with pytest.raises(RuntimeError, match="injected failure"):
        call_node(FreeInvKSampler, model=failing_model, inversion=run_inversion(job), editor=editor, **get_prompts(job))
    assert torch.equal(run_stock_sampler(), expected)


def test_inversion_cache_hits_only_if_edited_text_alone_changes(miniature, job):
    controlnet, hint = loading.load_controlnet(), torch.rand(1, 64, 96, 3)

    def encode_source(source_text, edited_text, strength=1.0):
        source, edited = call_node(EditPrompts, clip=miniature.clip, source_text=source_text, edited_text=edited_text)
        control_inputs = {"control_net": controlnet, "image": hint, "strength": strength}
        return call_node(stock.ControlNetApplyAdvanced, positive=source, negative=edited, **control_inputs)[0]

    job = job | {"steps": 2, "source": encode_source("a ball", "a cube")}
    for description, overrides in {
        "source text": {"source": encode_source("a cone", "a cube")},
        "ControlNet strength": {"source": encode_source("a ball", "a cube", 0.5)},
        "model": {"model": job["model"].clone()},
        "latent": {"latent": {"samples": -job["latent"]["samples"]}},
        "seed": {"seed": 1},
    }.items():
        cached = run_inversion(job)
        assert run_inversion(job, source=encode_source("a ball", "a cone")) is cached
        assert run_inversion(job, **overrides) is not cached, description


def test_inversion_is_freed_with_its_model_even_if_its_prompt_references_the_latent(job):
    source = [[job["source"][0][0], {"reference_latents": [job["latent"]["samples"]]}]]
    weak_inversion = weakref.ref(run_inversion(job, model=job["model"].clone(), source=source))
    run_inversion(job, model=job["model"].clone())  # ComfyUI references the model that ran last
    gc.collect()
    assert weak_inversion() is None


def test_prompt_to_prompt_rejects_prompt_without_token_ids(job):
    with pytest.raises(ValueError, match="`positive` lacks the token ids.*EditPrompts"):
        sample_edited_latent(job, positive=[[job["positive"][0][0], {}]], editor="prompt_to_prompt", steps=2)


def test_prompt_to_prompt_rejects_model_with_replaced_cross_attention(job):
    model = job["model"].clone()
    for block in (("input", 3), ("middle", 0), *(("output", index) for index in range(3))):
        model.set_model_attn2_replace(lambda query, *_: query, *block)
    with pytest.raises(ValueError, match="replaces every cross-attention layer"):
        sample_edited_latent(job, model=model, editor="prompt_to_prompt", steps=2)


def test_masactrl_rejects_token_merging(clips):
    job = build_random_job(clips, "sd15", (1, 32, 32, 3), inpainting=True)
    with pytest.raises(ValueError, match="MasaCtrl.*ToMe"):
        sample_edited_latent(job, model=call_node(TomePatchModel, model=job["model"]), editor="masactrl", steps=2)


def test_value_injection_rejects_unet(job):
    with pytest.raises(ValueError, match="requires one of .*Flux, .* but `model` is UNetModel"):
        sample_edited_latent(job, editor="value_injection", steps=2)


def test_plug_and_play_rejects_flux(clips):
    job = build_random_job(clips, "flux", (1, 32, 32, 3), inpainting=True)
    with pytest.raises(ValueError, match="`model` is Flux.*`value_injection`"):
        sample_edited_latent(job, editor="plug_and_play", steps=2)


def test_fast_sampling_is_rejected(job):
    with pytest.raises(ValueError, match="Fast Sampling, which reuses"):
        sample_edited_latent(job, model=call_node(FastSampling, model=job["model"]), editor="none", steps=2)


def test_model_with_another_latent_space_is_rejected(job):
    with pytest.raises(ValueError, match="SD15 diffusion model, but `model` is a Pixels flow model"):
        call_node(FreeInvKSampler, model=build_gaussian_model("flow"), inversion=run_inversion(job), **get_prompts(job))


def test_empty_latent_is_rejected(job):
    with pytest.raises(ValueError, match="`latent` is an empty latent.*VAE Encode"):
        sample_edited_latent(job, latent={"samples": torch.zeros(1, 4, 16, 16)})
