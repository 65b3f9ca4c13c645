"""Several warped references, blended into one left panel."""

import numpy as np
import pytest
import torch

from easel.harness.calls import run_fill
from easel.harness.images import load_stereo_motorcycle
from easel.harness.metrics import compute_psnr
from easel.imaging.pipelines.canvas.mosaic import blend_mosaic
from easel.samplers.leftrefill.job import RefillJob
from easel.samplers.leftrefill.reference_mosaic import merge_references_into_mosaic

IMAGE, MASK, _ = (tensor[:, 80:330, 250:560] for tensor in load_stereo_motorcycle())
GROUND_TRUTH = 0.75 * IMAGE[0, :128, :128].numpy()
CONTEXT_MASK = np.pad(np.zeros((64, 64), bool), 32, constant_values=True)


def build_mosaic(panels, valid_masks):
    return torch.from_numpy(
        blend_mosaic(np.stack(panels), valid_masks, GROUND_TRUTH * CONTEXT_MASK[..., None], CONTEXT_MASK)
    )


def test_partial_views_are_exposure_matched_and_uncovered_pixels_are_gray():
    valid_masks = np.zeros((2, 128, 128), bool)
    valid_masks[0, :120, :70] = valid_masks[1, :120, 60:] = True
    result = build_mosaic(
        [0.5 * GROUND_TRUTH * valid_masks[0, ..., None], 0.8 * GROUND_TRUTH * valid_masks[1, ..., None]], valid_masks
    )
    assert compute_psnr(result[None, :120], torch.from_numpy(GROUND_TRUTH[:120])[None]) > 40
    assert (result[120:] == 0.5).all()


def test_occluder_in_one_of_three_references_is_rejected():
    occluded = GROUND_TRUTH.copy()
    occluded[45:85, 50:75] = 0.1, 0.7, 0.1
    assert (
        np.abs(
            build_mosaic([occluded, GROUND_TRUTH, GROUND_TRUTH], np.ones((3, 128, 128), bool)).numpy() - GROUND_TRUTH
        ).max()
        < 0.02
    )


def test_misaligned_references_are_not_averaged():
    shifted = np.where(CONTEXT_MASK[..., None], GROUND_TRUTH, np.roll(GROUND_TRUTH, 5, 1))
    assert (
        np.abs(build_mosaic([GROUND_TRUTH, shifted], np.ones((2, 128, 128), bool)).numpy() - GROUND_TRUTH).max() < 0.02
    )


@pytest.fixture(scope="module")
def two_view_job(miniature):
    return miniature.build_fill_job(IMAGE, MASK, torch.cat([IMAGE.roll(9, 2), 0.8 * IMAGE.roll(-7, 1)]))


def test_sampler_runs_one_canvas_for_warped_references(two_view_job):
    batch_sizes, model = set(), two_view_job["model"].clone()
    model.set_model_sampler_post_cfg_function(lambda step: batch_sizes.add(len(step["input"])) or step["denoised"])
    assert run_fill(two_view_job | {"model": model}, steps=2).shape == IMAGE.shape
    assert len(two_view_job["canvas"]) == 2
    assert batch_sizes == {1}


def test_per_view_tokens_or_a_controlnet_disable_the_mosaic(two_view_job, multi_view):
    controlled = [(prompt, extras | {"control": object()}) for prompt, extras in two_view_job["positive"]]
    for overrides in (multi_view.encode_fill_prompts(), {"positive": controlled}):
        job = RefillJob(**two_view_job | overrides)
        assert merge_references_into_mosaic(job) is job
