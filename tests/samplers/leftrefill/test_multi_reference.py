"""Multi-reference inpainting and the attention heatmap."""

from dataclasses import replace

import comfy.sample
import comfy.samplers
import nodes as stock
import pytest
import torch
from comfy_extras.nodes_hypertile import HyperTile
from comfy_extras.nodes_model_downscale import PatchModelAddDownscale
from comfy_extras.nodes_tomesd import TomePatchModel

from easel.embeddings.encoding import VIEW_PROMPTS_KEY
from easel.harness.calls import call_node, decode_and_crop, run_fill
from easel.harness.images import open_image, to_tensor
from easel.harness.metrics import compute_masked_psnr, is_peak_in_region
from easel.harness.miniature.examples import make_held_out_cases, make_held_out_partial_views
from easel.harness.partial_views import build_partial_view_job
from easel.nodes.fill.sampling import LeftRefillAttention, LeftRefillConditioning, LeftRefillSampler
from easel.nodes.samples import SAMPLES_DIRECTORY

DETERMINISTIC_SETTINGS = {"steps": 4, "sampler_name": "euler", "scheduler": "simple"}


@pytest.fixture
def small_checkpoint(multi_view):
    return replace(multi_view, panel_size=64)


def test_psnr_increases_with_partial_reference_count():
    jobs = (
        build_partial_view_job(multi_view=True, scene_count=12, reference_count=reference_count)
        for reference_count in (1, 2, 4)
    )
    one_reference_psnr, two_reference_psnr, four_reference_psnr = (
        compute_score(run_fill(job, steps=4)) for job, compute_score in jobs
    )
    assert one_reference_psnr.mean() < two_reference_psnr.mean()
    assert two_reference_psnr.mean() < four_reference_psnr.mean()
    gains = four_reference_psnr - one_reference_psnr
    standard_error = gains.std() / len(gains) ** 0.5
    assert gains.mean() > 2.2 * standard_error  # paired t-test over 12 scenes, p < 0.05


def test_informative_reference_is_used_at_any_index(multi_view):
    cases = make_held_out_cases(3)

    def compute_score(*indices):
        references = torch.full((3, 4, 128, 128, 3), 0.5)
        references[:, list(indices)] = cases.reference[:, None]
        result = run_fill(
            multi_view.build_fill_job_per_target(cases.target, cases.mask, references),
            **DETERMINISTIC_SETTINGS | {"steps": 2},
        )
        return float(compute_masked_psnr(result, cases.target, cases.mask).mean())

    blank_psnr, informative_psnrs = compute_score(), [compute_score(index) for index in range(4)]
    assert min(informative_psnrs) > blank_psnr + 3


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux"])
@pytest.mark.parametrize("is_inpainting", [True, False])
def test_last_of_eight_references_affects_result(family_job, family, is_inpainting):
    job = family_job(family, is_inpainting, references=8)
    settings = {**DETERMINISTIC_SETTINGS, "steps": 2, "cfg": 1.0}
    result, modified_canvas = run_fill(job, **settings), job["canvas"].clone()
    modified_canvas[-1, :, :64] = 1 - modified_canvas[-1, :, :64]
    assert len(result) == 1
    assert not torch.equal(run_fill(job, canvas=modified_canvas, **settings), result)


def test_references_do_not_affect_other_targets(multi_view):
    targets, masks, references = map(
        list, zip(*(make_held_out_partial_views(index, 3) for index in range(2)), strict=True)
    )
    results = []
    for second in (references[1], references[1].flip(2)):
        job = multi_view.build_fill_job_per_target(
            torch.cat(targets), torch.cat(masks), torch.stack([references[0], second])
        )
        results.append(run_fill(job, **DETERMINISTIC_SETTINGS))
    assert torch.equal(results[0][0], results[1][0])
    assert not torch.equal(results[0][1], results[1][1])


def test_separate_cond_and_uncond_calls_match_batched_call(small_checkpoint, monkeypatch):
    job = small_checkpoint.build_fill_job(*make_held_out_partial_views(0))
    batched_result = run_fill(job, **DETERMINISTIC_SETTINGS)
    monkeypatch.setattr(job["model"].model, "memory_required", lambda shape, **_: 1e18 * (shape[0] == 8))
    monkeypatch.setattr("comfy.sampler_helpers.estimate_memory", lambda *_: (0, 0))
    model, batch_sizes = job["model"].clone(), set()
    model.set_model_input_block_patch(lambda hidden, _: batch_sizes.add(len(hidden)) or hidden)
    assert torch.allclose(run_fill(job, model=model, **DETERMINISTIC_SETTINGS), batched_result, atol=1e-3)
    assert batch_sizes == {4}


def test_each_canvas_receives_its_view_tokens(small_checkpoint):
    cases = make_held_out_cases(2)
    job = small_checkpoint.build_fill_job(cases.target, cases.mask, torch.cat([cases.reference, cases.reference[:1]]))
    model, contexts = job["model"].clone(), []
    model.set_model_attn2_patch(lambda query, key, value, _: contexts.append(key) or (query, key, value))
    call_node(LeftRefillSampler, **{**job, "model": model}, steps=1, cfg=1.0)
    view_prompts = job["positive"][0][1][VIEW_PROMPTS_KEY]
    assert torch.allclose(contexts[0].cpu().float(), view_prompts[[0, 1, 2, 0, 1, 2]], atol=1e-2)
    assert not torch.allclose(view_prompts[0], view_prompts[1], atol=1e-2)


def test_conditioning_edits_are_preserved_with_view_tokens(multi_view):
    job = multi_view.build_fill_job(*make_held_out_partial_views(0, 2))
    concatenated = call_node(
        stock.ConditioningConcat, conditioning_to=job["positive"], conditioning_from=job["negative"]
    )
    zeroed = call_node(stock.ConditioningZeroOut, conditioning=job["positive"])
    _, ((positive, _),), ((negative, _),), *_ = call_node(
        LeftRefillConditioning, **job | {"positive": concatenated, "negative": zeroed}
    )
    assert torch.equal(positive[:, :77], job["positive"][0][1][VIEW_PROMPTS_KEY][:2])
    assert torch.equal(positive[1:, 77:], job["negative"][0][0])
    assert not negative.any()


def test_single_view_tokens_average_per_reference_predictions(miniature):
    target, mask, references = make_held_out_partial_views(0, 2)

    def predict_target(reference_batch):
        job = miniature.build_fill_job(target, mask, reference_batch)
        model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **job)
        zero_latent, sampler = torch.zeros_like(latent["samples"]), comfy.samplers.sampler_object("euler")
        sigmas = torch.tensor([14.0, 0.0])
        return comfy.sample.sample_custom(model, zero_latent, 2.5, sampler, sigmas, positive, negative, zero_latent)[
            0, ..., 16:
        ]

    first, second = map(predict_target, references.split(1))
    assert torch.allclose(predict_target(references), (first + second) / 2, atol=1e-3)
    assert not torch.allclose(first, second, atol=0.1)


def test_reference_count_above_token_limit_raises(multi_view):
    with pytest.raises(ValueError, match="up to 4 references, and `layout` has 5"):
        run_fill(multi_view.build_fill_job(*make_held_out_partial_views(0, 5)))


def test_deep_shrink_supports_multiple_references(small_checkpoint):
    job = small_checkpoint.build_fill_job(*make_held_out_partial_views(0, 2))
    deep_shrink_model = call_node(PatchModelAddDownscale, model=job["model"], block_number=1, end_percent=0.5)
    result = run_fill(job, model=deep_shrink_model, **DETERMINISTIC_SETTINGS)
    assert result.isfinite().all()
    assert not torch.equal(result, run_fill(job, **DETERMINISTIC_SETTINGS))


def test_tome_supports_multiple_references_and_hypertile_raises(family_job):
    job = family_job("sd2", references=2)
    ((prompt, extras),) = job["positive"]
    job["positive"] = [[prompt, {**extras, VIEW_PROMPTS_KEY: torch.cat([prompt] * 2)}]]
    tome_result = run_fill(job, model=call_node(TomePatchModel, model=job["model"]), **DETERMINISTIC_SETTINGS)
    assert 0 < (tome_result - run_fill(job, **DETERMINISTIC_SETTINGS)).abs().mean() < 0.01
    with pytest.raises(ValueError, match="HyperTile"):
        run_fill(job, model=call_node(HyperTile, model=job["model"], tile_size=32), **DETERMINISTIC_SETTINGS)


def test_heatmap_with_tome_raises(family_job):
    job = family_job("sd2")
    with pytest.raises(ValueError, match="ToMe"):
        call_node(
            LeftRefillAttention,
            **job | {"model": call_node(TomePatchModel, model=job["model"])},
            **DETERMINISTIC_SETTINGS,
        )


def test_heatmap_peaks_on_masked_object_in_reference(multi_view):
    cases = make_held_out_cases(8)
    references = torch.stack([torch.full_like(cases.reference, 0.5), cases.reference], 1)
    _, heatmaps, _ = call_node(
        LeftRefillAttention, **multi_view.build_fill_job_per_target(cases.target, cases.mask, references), steps=4
    )
    object_masks = cases.subject_in_reference
    assert is_peak_in_region(torch.cat([0 * object_masks, object_masks], 2), heatmaps).sum() >= 6


@pytest.mark.parametrize("family", ["sd2", "flux"])
@pytest.mark.parametrize("reference_count", [1, 3])
def test_heatmap_has_one_image_per_step_and_preserves_fill(family_job, family, reference_count):
    job = family_job(family, references=reference_count)
    latent, heatmaps, step_heatmaps = call_node(LeftRefillAttention, **job, **DETERMINISTIC_SETTINGS)
    assert heatmaps.shape == (1, 64, 64 * reference_count, 3)
    assert step_heatmaps.shape == (4, 64, 64 * reference_count, 3)
    assert not torch.equal(step_heatmaps[0], step_heatmaps[-1])
    assert torch.allclose(decode_and_crop(job, latent), run_fill(job, **DETERMINISTIC_SETTINGS), atol=1e-3)


@pytest.mark.parametrize("unrelated_index", [0, 1])
def test_unrelated_reference_is_excluded_from_fill_and_heatmap(miniature, scene, unrelated_index):
    target, mask, reference = scene
    unrelated_image = to_tensor(open_image(SAMPLES_DIRECTORY / "easel-cat.jpg").resize((128, 128)))[None]
    job = miniature.build_fill_job(target, mask, torch.cat([unrelated_image, reference]).roll(unrelated_index, 0))
    latent, heatmaps, _ = call_node(LeftRefillAttention, **job, **DETERMINISTIC_SETTINGS)
    # At batch index 1, the related reference's half starts from different noise than in the single-reference run.
    expected = run_fill(miniature.build_fill_job(*scene), **DETERMINISTIC_SETTINGS)
    assert compute_masked_psnr(decode_and_crop(job, latent), expected, mask) > (60 if unrelated_index else 28)
    peak_intensities = [float((panel[..., 0] - panel[..., 2]).max()) for panel in heatmaps.chunk(2, 2)]
    assert peak_intensities[unrelated_index] == 0
    assert peak_intensities[1 - unrelated_index] > 0
