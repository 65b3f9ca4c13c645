"""The Aligned Fill node, on images with a known ground truth."""

import itertools
import re
from pathlib import Path

import comfy.model_management
import comfy.utils
import cv2
import numpy as np
import pytest
import skimage.data
import torch

from easel.harness.calls import call_node
from easel.harness.fill_evaluation import PAIRS_DIRECTORY, fill_with_opencv, make_hole_mask, read_cases, score_fill
from easel.harness.images import load_stereo_motorcycle
from easel.harness.metrics import compute_masked_psnr
from easel.imaging.core.geometry import Size
from easel.imaging.core.masks import build_inpaint_region
from easel.imaging.core.resize import resize_tensor
from easel.imaging.pipelines.photo_fill.fusion import MAX_EXPECTED_ERROR
from easel.nodes.fill.aligned import AlignedFill
from easel.nodes.fill.canvas import StitchCanvas

SIZE = Size(200, 300)
IMAGE, UNRELATED, BACKGROUND = (
    resize_tensor(torch.from_numpy(pixels) / 255, SIZE).clamp(0, 1)[None]
    for pixels in (skimage.data.stereo_motorcycle()[0], skimage.data.chelsea(), skimage.data.astronaut()[:340])
)
MASK = make_hole_mask(SIZE, 0.5, 0.5, 0.2)
OCCLUDER_COLOR = torch.tensor([0.1, 0.9, 0.9])
TARGET_PSNR, TARGET_SSIM = 24, 0.66  # the targets for the real pairs in docs/measurements.md


def run_fill(*references, ground_truth=IMAGE, mask=MASK, **inputs):
    further_references = {f"reference_{number}": image for number, image in enumerate(references[1:], 2)}
    target = ground_truth.masked_fill(mask[..., None] > 0, 0.5)
    return call_node(AlignedFill, target=target, mask=mask, reference=references[0], **further_references, **inputs)


def rotate_image(image, degrees, scale=1.0):
    side_length = round(370 * scale)
    matrix = cv2.getRotationMatrix2D((150, 100), degrees, scale)
    matrix[:, 2] += side_length / 2 - np.array([150, 100])
    rotated = cv2.warpAffine(image[0].numpy(), matrix, (side_length, side_length), flags=cv2.INTER_CUBIC)
    return torch.from_numpy(rotated)[None].clamp(0, 1)


def add_occluder(rows, columns):
    image = IMAGE.clone()
    image[:, rows, columns] = OCCLUDER_COLOR
    return image


def compute_masked_mean(values, mask=MASK):
    return float((values * mask).sum() / mask.sum())


@pytest.fixture(scope="module")
def stereo_fill():
    ground_truth, mask, reference = load_stereo_motorcycle()
    image, unsure, _ = run_fill(reference, ground_truth=ground_truth, mask=mask)
    return ground_truth, mask, reference, image, unsure


@pytest.fixture(scope="module")
def synthesized_fill():
    return call_node(AlignedFill, target=IMAGE, mask=MASK)[0]


@pytest.mark.parametrize(("degrees", "scale", "gamma"), [(37, 1, 1), (180, 1, 1.3), (263, 2.2, 1)])
def test_a_rotated_copy_with_a_color_cast_restores_the_ground_truth(degrees, scale, gamma):
    image, unsure, report = run_fill(rotate_image(IMAGE, degrees, scale) ** gamma * torch.tensor([0.6, 0.5, 0.35]))
    assert compute_masked_psnr(image, IMAGE, MASK) > 30
    assert not unsure.any()
    assert "100% from `reference`; 100% is sure" in report


def test_a_stereo_pair_beats_one_homography_and_keeps_its_detail(stereo_fill):
    ground_truth, mask, reference, image, _ = stereo_fill
    baseline = fill_with_opencv(ground_truth * (1 - mask[..., None]), mask, reference)
    scores = score_fill(image, ground_truth, mask)
    assert scores.psnr > score_fill(baseline, ground_truth, mask).psnr
    assert scores.laplacian_ratio > 0.8


def test_the_unsure_mask_of_a_stereo_pair_predicts_the_true_error(stereo_fill):
    ground_truth, mask, _, image, unsure = stereo_fill
    error = (image - ground_truth)[0].square().mean(-1).sqrt().numpy()
    is_inaccurate = torch.from_numpy(cv2.GaussianBlur(error, (0, 0), 5) > MAX_EXPECTED_ERROR)
    assert compute_masked_mean(unsure, mask * is_inaccurate) > 0.9  # sensitivity
    assert compute_masked_mean(1 - unsure, mask * ~is_inaccurate) > 0.1  # specificity
    assert compute_masked_psnr(image, ground_truth, mask * (1 - unsure)) > -20 * np.log10(MAX_EXPECTED_ERROR)


def test_the_unsure_mask_is_a_valid_mask_for_stitch_canvas(stereo_fill):
    _, _, reference, image, unsure = stereo_fill
    assert call_node(StitchCanvas, target=image, mask=unsure, reference=reference)[1].any()


@pytest.mark.parametrize(
    "reference", [UNRELATED, IMAGE.flip(2), torch.zeros(1, 8, 8, 3)], ids=["unrelated", "mirrored", "black"]
)
def test_an_unmatched_reference_gives_the_fill_without_one(reference, synthesized_fill):
    image, unsure, report = run_fill(reference)
    assert torch.equal(image, synthesized_fill)
    assert compute_masked_mean(unsure) == 1
    assert "`reference` does not match" in report


def test_the_target_as_its_own_reference_gives_the_fill_without_one(synthesized_fill):
    target = add_occluder(slice(85, 115), slice(140, 160))
    image, _, report = call_node(AlignedFill, target=target, mask=MASK, reference=target * 0.99)
    assert torch.equal(image, synthesized_fill)
    assert "`reference` is the same as the target here" in report


def test_the_report_names_each_reference_by_its_socket():
    references = {"reference": torch.zeros(2, 8, 8, 3), "reference_3": IMAGE}
    report = call_node(AlignedFill, target=IMAGE * (1 - MASK[..., None]), mask=MASK, **references)[2]
    assert "100% from `reference_3`" in report
    assert "`reference` (picture 2) does not match" in report


def test_the_part_that_no_reference_shows_is_synthesized():
    image, unsure, report = run_fill(IMAGE[:, :, :150])
    shown, hidden = MASK * (torch.arange(300) < 140), MASK * (torch.arange(300) > 152)
    assert compute_masked_psnr(image, IMAGE, shown) > 30
    assert score_fill(image, IMAGE, hidden).laplacian_ratio > 0.5
    assert compute_masked_mean(unsure, hidden) == 1
    assert re.search(r"[45]\d% from `reference`, [45]\d% synthesized", report)


def test_each_region_is_filled_from_the_reference_that_shows_it_as_the_report_says():
    mask = make_hole_mask(SIZE, 0.15, 0.3, 0.06) + make_hole_mask(SIZE, 0.85, 0.7, 0.06)
    image, unsure, report = run_fill(IMAGE[:, :, :140], IMAGE[:, :, 160:] * 0.7, mask=mask)
    first_line, second_line = report.splitlines()
    assert "100% from `reference`" in first_line
    assert "100% from `reference_2`" in second_line
    assert "`reference_2` matches, but the hole lies outside it" in first_line
    assert compute_masked_psnr(image, IMAGE, mask) > 35
    assert not unsure.any()


def test_lines_stay_straight_where_the_region_spans_two_depths():
    def render_view(disparity):
        far, near = BACKGROUND.clone(), IMAGE.clone()
        far[:, :, 140:142] = near[:, :, 160:162] = torch.tensor([0.0, 1.0, 0.0])
        return torch.cat([far.roll(disparity, 2)[:, :100], near.roll(3 * disparity, 2)[:, 100:]], 1)

    image = run_fill(render_view(4), ground_truth=render_view(0))[0][0]
    line_columns = (image[..., 1] - image[..., 0] - image[..., 2]).argmax(1)
    # The depth discontinuity at row 100 may be misplaced by a few pixels.
    assert (line_columns[:88] - 140.5).abs().max() < 2
    assert (line_columns[112:] - 160.5).abs().max() < 2


def test_two_references_triangulate_an_object_that_lies_entirely_inside_the_region():
    def render_view(disparity):
        image = BACKGROUND.roll(disparity, 2)
        image[:, 150:] = IMAGE.roll(2 * disparity, 2)[:, 150:]
        image[:, 80:120, 130 + 2 * disparity : 170 + 2 * disparity] = IMAGE[:, 100:140, 130:170]
        return image

    ground_truth = render_view(0)
    one_reference_psnr, two_reference_psnr = (
        compute_masked_psnr(run_fill(*map(render_view, disparities), ground_truth=ground_truth)[0], ground_truth, MASK)
        for disparities in ([3], [3, -2])
    )
    assert two_reference_psnr > one_reference_psnr + 4


def test_an_occluder_on_the_boundary_is_unsure():
    unsure = run_fill(add_occluder(slice(110, 200), slice(140, 160)))[1]
    assert unsure[0, 115:135, 142:158].all()
    assert compute_masked_mean(unsure) < 0.6


def test_an_occluder_on_the_boundary_is_not_pasted_from_the_only_reference():
    image = run_fill(add_occluder(slice(90, 200), slice(140, 160)))[0]
    assert (image - OCCLUDER_COLOR).norm(dim=-1).min() > 0.3


def test_references_that_disagree_are_not_averaged_into_ghosts():
    rails = [add_occluder(slice(80, 120), slice(left, left + 2)) for left in (135, 150, 165)]
    distances = (run_fill(*rails)[0][0, 90:110, [136, 151, 166]] - OCCLUDER_COLOR).norm(dim=-1)
    opacities = 1 - distances / (IMAGE[0, 90:110, [136, 151, 166]] - OCCLUDER_COLOR).norm(dim=-1)
    assert not ((opacities.mean(0) > 0.15) & (opacities.mean(0) < 0.7)).any()


def test_a_reference_that_must_be_enlarged_three_times_is_unsure():
    ground_truth = resize_tensor(IMAGE[0], Size(600, 900)).clamp(0, 1)[None]
    mask = make_hole_mask(Size(600, 900), 0.5, 0.5, 0.1)
    _, unsure, report = run_fill(IMAGE, ground_truth=ground_truth, mask=mask)
    assert "100% from `reference`" in report
    assert compute_masked_mean(unsure, mask) == 1


def test_a_grid_of_equal_windows_is_matched_by_the_whole_scene():
    facade, mask = torch.full((1, 900, 1300, 3), 0.6), torch.zeros(1, 870, 1200)
    for top, left in itertools.product(range(120, 760, 100), range(120, 1060, 100)):
        facade[:, top : top + 60, left : left + 50] = 0.15
        facade[:, top + 28 : top + 32, left : left + 50] = facade[:, top : top + 60, left + 23 : left + 27] = 0.8
    facade[:, 420:480, 620:670], mask[:, 405:495, 605:685] = torch.tensor([1, 0.9, 0.4]), 1
    noise = 0.01 * torch.randn(2, *facade.shape, generator=torch.Generator().manual_seed(0))
    target, reference = (facade + noise).clamp(0, 1)
    image = run_fill(reference[:, 30:, 100:], ground_truth=target[:, :870, :1200], mask=mask)[0]
    assert image[0, 425:475, 625:665].mean((0, 1)).tolist() == pytest.approx([1, 0.9, 0.4], abs=0.04)


def test_threads_do_not_change_the_result(monkeypatch):
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        results.append(run_fill(rotate_image(IMAGE, 10), IMAGE.roll(5, 2))[0])
    assert torch.equal(*results)


def test_an_occluder_on_the_boundary_is_replaced_from_a_second_reference():
    image = run_fill(add_occluder(slice(110, 200), slice(140, 160)), rotate_image(IMAGE, 10))[0]
    assert compute_masked_psnr(image, IMAGE, MASK) > 30


def test_an_occluder_inside_the_region_is_unsure_with_two_references():
    unsure = run_fill(add_occluder(slice(85, 115), slice(140, 160)), IMAGE)[1]
    assert unsure[0, 90:110, 145:155].all()


def test_an_occluder_inside_the_region_is_rejected_with_three_references():
    image, unsure, _ = run_fill(add_occluder(slice(85, 115), slice(140, 160)), IMAGE, rotate_image(IMAGE, 10))
    assert compute_masked_psnr(image, IMAGE, MASK) > 30
    assert not unsure.any()


def test_a_references_transparent_pixels_are_never_used():
    slices = slice(85, 115), slice(140, 160)
    cutout_mask = torch.zeros_like(MASK)
    cutout_mask[0][slices] = 1
    image, unsure, _ = run_fill(add_occluder(*slices), cutout_mask=cutout_mask)
    assert torch.equal(image, run_fill(torch.cat([IMAGE, 1 - cutout_mask[..., None]], -1))[0])
    assert unsure[0][slices].all()
    assert compute_masked_mean(unsure) < 0.5


@pytest.mark.parametrize(("grow", "blend"), [(8, 16), (0, 0)])
def test_only_the_region_changes_independently_of_its_content_and_of_global_seeds(grow, blend):
    reference, torch_state, numpy_state = (
        rotate_image(IMAGE, 20),
        torch.get_rng_state(),
        np.random.get_state()[1].copy(),
    )
    image, unsure, _ = run_fill(reference, grow=grow, blend=blend)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert np.array_equal(numpy_state, np.random.get_state()[1])
    region, is_outside = build_inpaint_region(MASK[0].numpy(), SIZE, grow, blend), np.ones(SIZE, bool)
    is_outside[region.box.slices] = region.weight == 0
    assert torch.equal(image[0][is_outside], IMAGE[0][is_outside])
    assert compute_masked_psnr(image, IMAGE, MASK) > 30
    cv2.setRNGSeed(7)
    nan_target = IMAGE.masked_fill(MASK[..., None] > 0, torch.nan)
    repeated = call_node(AlignedFill, target=nan_target, mask=MASK, reference=reference, grow=grow, blend=blend)
    assert torch.equal(image, repeated[0])
    assert torch.equal(unsure, repeated[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_erased_area_becomes_opaque_in_a_copy_of_the_same_dtype(dtype):
    target = (torch.cat([IMAGE, torch.ones_like(MASK[..., None])], -1) * (1 - MASK[..., None])).to(dtype)
    target[:, :5, :5, 3] = 0.25
    node_input = target.clone()
    image = call_node(AlignedFill, target=node_input, mask=MASK, reference=IMAGE.to(dtype))[0]
    assert torch.equal(node_input, target)
    assert image.dtype == dtype
    assert torch.equal(image[..., 3], torch.maximum(target[..., 3], MASK.to(dtype)))
    assert compute_masked_psnr(image[..., :3].float(), IMAGE, MASK) > 35


def test_batch_items_are_filled_independently_with_progress(monkeypatch):
    fractions = []
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *_, **__: fractions.append(value / total)
    )
    batch, masks = torch.cat([IMAGE * 0.5, UNRELATED, IMAGE]), torch.cat([MASK, 0 * MASK, MASK])
    images, unsure, report = run_fill(rotate_image(IMAGE, 5), ground_truth=batch, mask=masks)
    assert fractions == sorted(fractions)
    assert fractions[0] < 0.5
    assert fractions[-1] == 1
    assert torch.equal(images[1], UNRELATED[0])
    assert not unsure.any()
    assert "Picture 2. The mask is empty" in report
    assert torch.equal(images[2:], run_fill(rotate_image(IMAGE, 5))[0])


def test_cancellation_raises():
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run_fill(IMAGE)


@pytest.mark.parametrize("size", [Size(1, 2), Size(9, 700), Size(700, 50), Size(60, 60)])
def test_a_corner_region_of_a_small_or_narrow_image_is_accurate_or_unsure(size):
    ground_truth, mask = resize_tensor(IMAGE[0], size).clamp(0, 1)[None], torch.zeros(1, *size)
    mask[:, -1 - size.height // 20 :, -1 - size.width // 20 :] = 1
    image, unsure, _ = run_fill(ground_truth, ground_truth=ground_truth, mask=mask, grow=0, blend=1)
    assert image.isfinite().all()
    assert compute_masked_mean(unsure, mask) == 1 or compute_masked_psnr(image, ground_truth, mask) > 30


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"mask": torch.zeros(1, 64, 64)}, "`mask` is empty"),
        ({"mask": torch.ones(1, *SIZE)}, "covers the whole"),
        ({"mask": torch.ones(1, 50, 50)}, "a different shape"),
        ({"reference": IMAGE.expand(9, -1, -1, -1)}, "limit of 8"),
        ({"reference": IMAGE * torch.nan}, "NaN"),
    ],
)
def test_invalid_input_raises_a_specific_error(inputs, message):
    with pytest.raises(ValueError, match=message):
        call_node(AlignedFill, **{"target": IMAGE, "mask": MASK, "reference": IMAGE * 0.8} | inputs)


@pytest.mark.skipif(not PAIRS_DIRECTORY, reason="EASEL_PAIRS names no directory of real pairs")
def test_real_pairs_meet_the_quality_targets_and_keep_their_detail():
    scores = []
    for case in read_cases(Path(PAIRS_DIRECTORY)):
        image = run_fill(case.references[0], ground_truth=case.ground_truth, mask=case.mask)[0]
        scores.append(score_fill(image, case.ground_truth, case.mask))
    psnr, ssim, laplacian_ratio = np.mean(scores, 0)
    assert psnr > TARGET_PSNR
    assert ssim > TARGET_SSIM
    assert laplacian_ratio > 0.8
