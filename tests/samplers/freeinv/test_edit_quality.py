"""Reduced versions of the edit quality checks of `make evaluate`, on the miniature."""

from dataclasses import replace
from statistics import fmean

import comfy.utils
import pytest
import torch
from comfy.cli_args import LatentPreviewMethod, args

from easel.harness.edit_evaluation import EditEvaluation
from easel.harness.editing import (
    build_edit_job,
    decode_latent,
    run_edit,
    sample_edited_latent,
    sample_latent_and_region,
)
from easel.harness.images import to_tensor
from easel.harness.metrics import compute_psnr
from easel.harness.miniature.edits import compute_flicker, make_held_out_edit, render_panning_video, replace_subject
from easel.harness.miniature.render import render_scene
from easel.harness.synthetic_edits import compute_iou
from easel.harness.timing import measure_peak_tensor_bytes
from easel.tests.samplers.freeinv.conftest import build_case_job

CASE_COUNT = 6
COLOR_EDIT_INDICES = range(0, CASE_COUNT, 2)


@pytest.fixture(scope="module")
def evaluation(miniature):
    return EditEvaluation(miniature, CASE_COUNT)


def compute_mean_subject_iou(cases, images):
    return fmean(cases[index].compute_subject_iou(images[index]) for index in COLOR_EDIT_INDICES)


@pytest.mark.parametrize("index", range(CASE_COUNT))
def test_success_metric_accepts_ground_truth_and_rejects_source(index):
    case = make_held_out_edit(index)
    assert case.is_edit_applied(case.views[1][0])
    assert not case.is_edit_applied(case.source_image)


def test_default_edit_succeeds_in_most_cases(evaluation):
    is_applied, _ = evaluation.score_images(evaluation.default_outputs.decoded)
    assert is_applied.sum() > CASE_COUNT / 2


def test_default_edit_has_higher_background_psnr_than_ddim_inversion(miniature, evaluation):
    baseline = sample_edited_latent(evaluation.job, solver="ddim", editor="none", preserve=0.0, cfg=3.0)
    _, psnr = evaluation.score_images(evaluation.default_outputs.decoded)
    _, baseline_psnr = evaluation.score_images(decode_latent(miniature, baseline))
    assert (psnr - baseline_psnr).mean() > 3


def test_color_edit_preserves_subject_outline(evaluation):
    assert compute_mean_subject_iou(evaluation.cases, evaluation.default_outputs.decoded) > 0.7


def test_pasted_color_edit_matches_subject_mask(evaluation):
    cases, outputs = evaluation.cases, evaluation.default_outputs
    assert compute_mean_subject_iou(cases, outputs.pasted) > 0.85
    mask_ious = [compute_iou(outputs.mask[index] > 0.5, cases[index].views[1][1] == 1) for index in COLOR_EDIT_INDICES]
    assert fmean(mask_ious) > 0.85


def test_combined_color_and_shape_edit_changes_the_outline(miniature):
    case = make_held_out_edit(300)
    assert case.scene.solids[0].shape != "cone"
    cone = replace(case.edited_scene.solids[0], shape="cone")
    case = replace(case, edited_scene=replace_subject(case.edited_scene, cone))
    latent, _, is_recolor = run_edit(build_case_job(miniature, case))
    assert not is_recolor
    assert case.is_edit_applied(decode_latent(miniature, latent["samples"])[0])


def test_recolor_output_requires_unmasked_color_only_image_edit_at_full_preserve(miniature):
    job = build_edit_job(miniature, torch.rand(1, 32, 32, 3), "a red ball", "a blue ball") | {"steps": 2}
    assert run_edit(job)[2]
    assert not run_edit(job, preserve=0.5)[2]
    assert not run_edit(job, mask=torch.ones(1, 32, 32))[2]
    assert not run_edit(job, editor="tokenflow")[2]
    assert not run_edit(job, positive=job["negative"])[2]


@pytest.fixture(scope="module")
def absent_subject_job(miniature):
    """An edit of two frames, of which only the first shows the subject."""
    case = make_held_out_edit(104)
    wide_image, _ = render_scene(case.scene, case.camera, 128, 384)
    return build_case_job(miniature, case, torch.stack([wide_image[:, 128:256], wide_image[:, 256:]])) | {"steps": 4}


def test_video_frame_without_subject_is_unchanged(absent_subject_job):
    latent, region = sample_latent_and_region(absent_subject_job, editor="tokenflow")
    change = (latent["samples"] - absent_subject_job["latent"]["samples"]).abs().amax((1, 2, 3))
    assert region[0].any()
    assert change[0] > 1
    assert not region[1].any()
    assert change[1] < 1e-5


def test_still_image_without_subject_is_editable(absent_subject_job):
    _, region = sample_latent_and_region(absent_subject_job)
    assert region[1].any()  # the edit may add the subject


def test_edit_propagates_to_subject_cropped_by_frame_border(miniature):
    case = make_held_out_edit(106)
    wide_image, labels = render_scene(case.scene, case.camera, 128, 448)
    subject_left = int((labels == 1).any(0).nonzero().min())
    crop_lefts = [subject_left + offset for offset in (-16, -4, 8, 16, 28, 44)]
    frames, subject_masks = (
        torch.stack([image[:, left : left + 128] for left in crop_lefts]) for image in (wide_image, labels == 1)
    )
    assert subject_masks[3, :, 0].any()
    latent, region = sample_latent_and_region(build_case_job(miniature, case, frames), editor="tokenflow", steps=6)
    change = (decode_latent(miniature, latent["samples"][3:4])[0] - frames[3]).norm(dim=-1)
    assert change[subject_masks[3]].mean() > 0.4
    assert not region[-1].any()


def test_previews_progress_from_decoded_source_to_edit(miniature, monkeypatch):
    case, previews = make_held_out_edit(0), []
    monkeypatch.setattr(args, "preview_method", LatentPreviewMethod.Auto)
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda _, __, preview, **___: previews.append(preview))
    job = build_case_job(miniature, case)
    result = decode_latent(miniature, sample_edited_latent(job, vae=miniature.vae, steps=6))[0]
    first, *_, last = (preview[1] for preview in previews if preview)
    assert first.size == last.size == (512, 512)
    first, last = (to_tensor(preview.resize((128, 128))) for preview in (first, last))
    assert compute_psnr(first[None], decode_latent(miniature, job["latent"]["samples"])) > 30
    assert (last - result).square().mean() < (last - case.source_image).square().mean()


def estimate_region(checkpoint, case, preserve=1.0):
    return sample_latent_and_region(build_case_job(checkpoint, case), steps=4, preserve=preserve, editor="none")[1]


def test_region_covers_the_object_that_the_changed_words_name(miniature):
    case = make_held_out_edit(0)
    edited_floor = replace(case.scene.floor, color_name="coal", pattern="checked")
    floor_case = replace(case, edited_scene=replace(case.scene, floor=edited_floor))
    subject_mask = torch.nn.functional.avg_pool2d((case.views[0][1] == 1).float()[None], 8) > 0.5
    subject_region = estimate_region(miniature, case)
    assert subject_region[subject_mask].mean() > 0.9
    assert subject_region.mean() < 0.3
    assert estimate_region(miniature, floor_case)[~subject_mask].mean() > 0.7


def test_region_grows_to_whole_image_as_preserve_decreases(miniature):
    case = make_held_out_edit(0)
    fractions = [estimate_region(miniature, case, preserve).mean() for preserve in (1.0, 0.3, 0.0)]
    assert fractions[0] < fractions[1] < fractions[2] == 1


def test_tokenflow_halves_flicker_without_suppressing_the_edit(miniature):
    editors = ("plug_and_play", "tokenflow")
    flicker, edit_magnitude = dict.fromkeys(editors, 0.0), dict.fromkeys(editors, 0.0)
    for case in map(make_held_out_edit, range(2)):
        frames, shifts = render_panning_video(case, 4)
        job = build_case_job(miniature, case, frames)
        for editor in editors:
            result = decode_latent(miniature, sample_edited_latent(job, editor=editor, steps=8))
            flicker[editor] += compute_flicker(result, shifts)
            edit_magnitude[editor] += float((result - frames).square().mean())
    assert flicker["tokenflow"] < flicker["plug_and_play"] / 2
    assert edit_magnitude["tokenflow"] > 0.7 * edit_magnitude["plug_and_play"]


def test_peak_memory_is_independent_of_frame_count(miniature):
    def measure_peak_bytes(frame_count):
        job = build_edit_job(miniature, torch.rand(frame_count, 32, 32, 3), "a red ball", "a blue ball")
        return measure_peak_tensor_bytes(lambda: sample_edited_latent(job, steps=2, editor="tokenflow"))

    assert measure_peak_bytes(32) < 1.1 * measure_peak_bytes(16)
