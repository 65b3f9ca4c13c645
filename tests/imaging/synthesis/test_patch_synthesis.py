"""Aligned Fill with no reference, and the search that it rests on."""

import cv2
import numpy as np
import pytest
import skimage.data
import torch

from easel.harness.calls import call_node
from easel.harness.fill_evaluation import make_hole_mask, score_fill
from easel.harness.metrics import compute_masked_psnr
from easel.imaging.core.geometry import Box, Size
from easel.imaging.core.masked_image import MaskedImage
from easel.imaging.core.progress import report_progress_to
from easel.imaging.pipelines.photo_fill.pipeline import fill_images
from easel.imaging.synthesis.inpainting import split_hole
from easel.imaging.synthesis.labeling import spread_values
from easel.imaging.synthesis.refinement import refine_transforms
from easel.imaging.synthesis.search_window import extract_search_window
from easel.imaging.synthesis.template_matching import SOURCE_VARIANTS, TemplateMatcher
from easel.nodes.fill.aligned import AlignedFill

SIZE = Size(200, 300)
MASK = make_hole_mask(SIZE, 0.5, 0.5, 0.15)
GRAVEL, GRASS = (
    torch.from_numpy(pixels[:200, :300])[None, ..., None].repeat(1, 1, 1, 3) / 255
    for pixels in (skimage.data.gravel(), skimage.data.grass())
)


def run_fill(image, mask=MASK, masked_value=0.5, **inputs):
    return call_node(AlignedFill, target=image.masked_fill(mask[..., None] > 0, masked_value), mask=mask, **inputs)


def create_noise(rng, size, sigma=2):
    noise = cv2.GaussianBlur(rng.standard_normal((*size, 3), np.float32), (0, 0), sigma)
    return 0.5 + 0.12 * noise / noise.std()


def test_a_texture_keeps_its_detail():
    assert 0.8 < score_fill(run_fill(GRAVEL)[0], GRAVEL, MASK).laplacian_ratio < 1.2


def test_a_synthesized_fill_is_unsure_and_reported():
    _, unsure, report = run_fill(GRAVEL)
    assert unsure[MASK > 0].all()
    assert "100% synthesized from the photo itself; 0% is sure" in report


def test_a_repeated_structure_is_continued_in_phase_under_a_brightness_gradient():
    image = GRAVEL[:, :47, :61].tile(1, 5, 5, 1)[:, :200, :300] * 0.6 + torch.linspace(0, 0.3, 300)[:, None]
    assert compute_masked_psnr(run_fill(image)[0], image, MASK) > 28


@pytest.mark.parametrize("slope", [0, 0.4])
def test_a_horizon_stays_straight(slope):
    rows, columns = torch.meshgrid(torch.arange(200), torch.arange(300), indexing="ij")
    height = rows - 100 - slope * (columns - 150)
    image = torch.where(height[..., None] < 0, 0.7 + 0.2 * GRAVEL, 0.3 * GRASS)
    is_wrong_side = (run_fill(image)[0][0, ..., 0] > 0.5) != (height < 0)
    assert not is_wrong_side[height.abs() > 3].any()


def test_a_wire_is_removed_across_the_frame():
    image, mask = GRAVEL[:, :23, :31].tile(1, 9, 20, 1)[:, :200, :600], np.zeros((200, 600), np.float32)
    mask = torch.from_numpy(cv2.line(mask, (0, 40), (600, 150), 1, 3))[None]
    assert compute_masked_psnr(run_fill(image, mask, grow=2)[0], image, mask) > 28


def test_a_hole_that_is_larger_than_its_sources_gets_texture_throughout():
    mask, center = torch.zeros_like(MASK), torch.zeros_like(MASK)
    mask[:, :, 90:], center[:, 50:150, 220:280] = 1, 1
    assert score_fill(run_fill(GRAVEL, mask)[0], GRAVEL, center).laplacian_ratio > 0.5


def test_values_above_one_are_copied():
    image = 20 * GRAVEL[:, :47, :61].tile(1, 5, 5, 1)[:, :200, :300] ** 2.2
    assert compute_masked_psnr(run_fill(image)[0] / 20, image / 20, MASK) > 28


@pytest.mark.parametrize("seed", range(8))
def test_no_masked_value_reaches_the_result_for_random_sizes_and_masks(seed):
    rng = np.random.default_rng(seed)
    size = Size(*rng.integers(2, 20 if seed < 3 else 120, 2).tolist())
    image, field = torch.from_numpy(create_noise(rng, size))[None].clamp(0, 1), create_noise(rng, size, 6)[..., 0]
    mask = torch.from_numpy(field > np.quantile(field, rng.uniform(0.2, 0.95)))[None].float()
    first, second = (run_fill(image, mask, value, grow=0, blend=seed)[0] for value in (0, torch.nan))
    assert torch.equal(first, second)


def test_cancellation_interrupts_one_hole():
    def cancel_halfway(fraction):
        if 0.2 < fraction < 0.8:
            raise InterruptedError

    with pytest.raises(InterruptedError), report_progress_to(cancel_halfway):
        fill_images(GRAVEL, MASK, [[]], 8, 16)


@pytest.mark.parametrize("seed", range(5))
def test_tiles_cover_each_pixel_of_a_hole_once(seed):
    hole_mask = np.abs(create_noise(np.random.default_rng(seed), Size(300, 500), 20)[..., 0] - 0.5) < 0.01
    counts = np.zeros(hole_mask.shape, int)
    for tile in split_hole(hole_mask, Box(0, 0, 300, 500)):
        counts[tile.slices] += 1
    assert (counts[hole_mask] == 1).all()


@pytest.fixture(params=range(6))
def planted_copy(request):
    """A window at full resolution whose hole's context is repeated, perhaps mirrored, and the transform to it."""
    rng, is_mirrored = np.random.default_rng(request.param), request.param % 2
    pixels, invalid_mask = create_noise(rng, Size(100, 100)), np.zeros((100, 100), bool)
    top, left = 40 + rng.integers(-20, 20), 40 + rng.choice([-22, 22])
    pixels[top : top + 20, left : left + 20] = pixels[40:60, 40:60][:, :: -1 if is_mirrored else 1]
    invalid_mask[45:55, 45:55] = True
    window = extract_search_window(MaskedImage(pixels, invalid_mask), Box(45, 45, 55, 55), np.ones((10, 10), bool), 10)
    x, y = left + 1 - window.box.left, top + 1 - window.box.top
    return window, np.array([[-1, 0, x + 17] if is_mirrored else [1, 0, x], [0, 1, y], [0, 0, 1]], float)


def test_the_search_finds_a_planted_copy(planted_copy):
    window, expected = planted_copy
    matches = TemplateMatcher(window, SOURCE_VARIANTS, 3).find_matches(window.context_weight, window.hole_mask, 1)
    np.testing.assert_allclose(matches[0], expected)


def test_refinement_removes_a_subpixel_error(planted_copy):
    window, expected = planted_copy
    perturbed = expected @ [[1.03, 0.02, 0.5], [0, 0.98, -0.6], [0, 0, 1]]
    np.testing.assert_allclose(refine_transforms(window, perturbed[None], window.context_weight)[0], expected, atol=0.1)


@pytest.mark.parametrize("size", [Size(7, 9), Size(1, 9), Size(7, 1)])
def test_spreading_equals_the_weighted_mean_under_a_dense_exponential_kernel(size):
    maps, weight = np.random.default_rng(0).random((2, 3, *size), np.float32)
    rows, columns = (np.exp(-np.abs(np.arange(length) - np.arange(length)[:, None]) / 2) for length in size)
    expected = (rows @ (maps * weight) @ columns) / (rows @ weight @ columns)
    assert spread_values(maps, weight, 2) == pytest.approx(expected, rel=1e-4)
