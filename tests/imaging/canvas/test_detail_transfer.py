"""The detail and grain of a fill in an image larger than its panel, with a model that outputs ground truth."""

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.functional import gaussian_blur

from easel.harness.calls import call_node
from easel.harness.fill_evaluation import score_fill
from easel.harness.images import load_stereo_motorcycle
from easel.harness.perfect_model import fill_with_ground_truth
from easel.imaging.core.geometry import Box, Size
from easel.imaging.core.masks import build_inpaint_region
from easel.imaging.pipelines.canvas.crop_clustering import cluster_regions
from easel.nodes.fill.canvas import CropRight, StitchCanvas, StitchHint

IMAGE = load_stereo_motorcycle()[0]
PLATE = IMAGE.roll((7, -11), (1, 2))


def make_box_mask(*boxes, size=(500, 741)):
    mask = torch.zeros(1, *size)
    for top, left, height, width in boxes:
        mask[:, top : top + height, left : left + width] = 1
    return mask


LARGE_MASK = make_box_mask((130, 250, 240, 200))


def test_clean_plate_restores_detail_and_an_unrelated_reference_adds_no_error():
    unrelated_image = torch.from_numpy(skimage.data.coffee())[None] / 255
    baseline, unrelated, plate = (
        fill_with_ground_truth(IMAGE, LARGE_MASK, reference=r, panel_size=192)
        for r in (None, unrelated_image, 0.8 * PLATE)
    )
    before, after = score_fill(baseline, IMAGE, LARGE_MASK), score_fill(plate, IMAGE, LARGE_MASK)
    assert after.psnr > before.psnr + 6
    assert after.laplacian_ratio > 0.8
    assert before.laplacian_ratio < 0.6
    assert score_fill(unrelated, IMAGE, LARGE_MASK).psnr > before.psnr - 0.05


def test_clean_plate_replaces_texture_resynthesized_by_a_vae():
    def resynthesize_texture(panels):
        smooth = gaussian_blur(panels.movedim(-1, 1), 5, 1.0).movedim(1, -1)
        return smooth + (panels - smooth).roll((2, 3), (1, 2))

    baseline, plate = (
        score_fill(
            fill_with_ground_truth(IMAGE, LARGE_MASK, resynthesize_texture, reference=r, panel_size=256),
            IMAGE,
            LARGE_MASK,
        )
        for r in (None, PLATE)
    )
    assert plate.psnr > baseline.psnr + 4


def test_texture_present_only_in_the_reference_is_not_transferred():
    ground_truth, plate = IMAGE.clone(), PLATE.clone()
    ground_truth[:, 200:300, 300:400] = 0.3
    plate[:, 207:307, 289:389] = (
        0.3 + 0.3 * torch.rand(25, 25, 1).repeat_interleave(4, 0).repeat_interleave(4, 1) - 0.15
    )
    result = fill_with_ground_truth(ground_truth, LARGE_MASK, reference=plate, panel_size=192)
    assert (result - ground_truth)[:, 215:285, 315:385].std() < 0.01


def test_fill_matches_the_grain_of_the_target():
    noisy_image = 0.5 + 0.02 * torch.randn(1, 900, 900, 1).expand(-1, -1, -1, 3)
    mask = make_box_mask((300, 300, 300, 300), size=(900, 900))
    result = fill_with_ground_truth(noisy_image, mask, reference=torch.rand(1, 64, 64, 3), panel_size=128)
    assert 0.016 < result[mask > 0].std() < 0.024


def test_smooth_gradient_gets_no_grain():
    gradient = torch.linspace(0.7, 0.9, 900)[None, :, None, None].expand(1, 900, 900, 3)
    result = fill_with_ground_truth(gradient, make_box_mask((300, 300, 300, 300), size=(900, 900)), panel_size=128)
    assert (result - gradient).abs().max() < 0.003


def test_distant_regions_are_each_filled_at_native_resolution():
    image, mask = torch.rand(1, 2000, 3000, 3), make_box_mask((50, 50, 40, 40), (1900, 2900, 40, 40), size=(2000, 3000))
    assert torch.allclose(fill_with_ground_truth(image, mask, panel_size=256), image, atol=1e-5)


def test_each_region_of_each_image_gets_its_own_fill_and_hint():
    masks = torch.cat([make_box_mask((20, 20, 30, 30), (450, 690, 30, 30)), make_box_mask((200, 300, 30, 30))])
    canvas, canvas_masks, layout, *_ = call_node(
        StitchCanvas, target=IMAGE, mask=masks, reference=PLATE, panel_size=128
    )
    levels = torch.linspace(0.2, 0.7, 6)
    model_output = canvas.repeat_interleave(2, 0).where(
        canvas_masks.repeat_interleave(2, 0)[..., None] == 0, levels.view(6, 1, 1, 1)
    )
    results, weight = call_node(CropRight, canvas=model_output, layout=layout)
    fill_values = torch.cat([results[:2, 35, 35, 0], results[:2, 465, 705, 0], results[2:, 215, 315, 0]])
    assert len(results) == 4
    assert torch.allclose(fill_values, levels, atol=0.02)
    assert torch.equal(results[weight == 0], IMAGE.expand_as(results)[weight == 0])
    assert (weight[::2] >= masks).all()
    hints = torch.tensor([0.25, 0.75]).view(2, 1, 1, 1).expand(2, 500, 741, 3)
    assert call_node(StitchHint, hint=hints, layout=layout)[:, 64, -64, 0].tolist() == pytest.approx([0.25, 0.25, 0.75])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 480), st.integers(0, 720)), min_size=1, max_size=20), st.integers(1, 8))
def test_clustering_partitions_the_region_into_at_most_max_count_crops(corners, max_count):
    size = Size(500, 741)
    region = build_inpaint_region(make_box_mask(*((*corner, 10, 10) for corner in corners))[0].numpy(), size, 2, 3)
    clusters, total = cluster_regions(region, size, 64, max_count), np.zeros(size, np.float32)
    for cluster in clusters:
        total[cluster.box.slices] += cluster.weight
    assert len(clusters) <= max_count
    assert np.array_equal(total[region.box.slices], region.weight)
    assert np.array_equal(
        sum(cluster.crop_repaint_mask(Box.from_size(size)) for cluster in clusters),
        region.crop_repaint_mask(Box.from_size(size)),
    )


def test_excess_regions_use_the_maximum_crop_count():
    mask = make_box_mask(*((30 + 120 * (index // 5), 30 + 150 * (index % 5), 10, 10) for index in range(20)))
    assert len(call_node(StitchCanvas, target=IMAGE, mask=mask, panel_size=64, grow=0, blend=0)[0]) == 8


def test_best_first_ranks_the_variation_that_matches_the_reference_first():
    canvas, canvas_masks, layout, *_ = call_node(
        StitchCanvas, target=IMAGE, mask=LARGE_MASK, reference=PLATE, panel_size=128
    )
    incorrect = (canvas.where(canvas_masks[..., None] == 0, values) for values in (canvas.flip(-1), canvas.mean()))
    canvases = torch.cat([*incorrect, canvas])
    unranked, ranked = (
        call_node(CropRight, canvas=canvases, layout=layout, best_first=flag)[0] for flag in (False, True)
    )
    assert torch.equal(ranked[0], unranked[2])
    assert not torch.equal(ranked[0], unranked[0])


def test_each_component_of_one_crop_gets_the_plate_detail():
    first, second = make_box_mask((130, 200, 90, 90)), make_box_mask((280, 420, 90, 90))
    baseline, plate = (
        fill_with_ground_truth(IMAGE, first + second, reference=r, panel_size=192, zoom=False) for r in (None, PLATE)
    )
    for mask in (first, second):
        assert score_fill(plate, IMAGE, mask).psnr > score_fill(baseline, IMAGE, mask).psnr + 3
