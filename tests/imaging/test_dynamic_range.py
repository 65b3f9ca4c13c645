"""A linear image's values above 1 survive every node that writes pixels, also when a model clips its output."""

import pytest
import torch

from easel.harness.calls import call_node
from easel.harness.images import load_stereo_motorcycle
from easel.harness.metrics import compute_masked_psnr, compute_psnr
from easel.nodes.edit.editing import PasteEdit
from easel.nodes.fill.aligned import AlignedFill
from easel.nodes.fill.canvas import CropRight, StitchCanvas
from easel.nodes.fill.video import ClipFill
from easel.nodes.scene import PlaceSubject, RestoreSubject
from easel.nodes.shadow_transfer import PlaceOnPhoto, RestorePhoto
from easel.nodes.tiles import MergeTiles, SplitTiles

SOURCE = load_stereo_motorcycle()[0][:, 60:316, 240:624]
LINEAR = 2 * SOURCE


def make_mask(rows, columns):
    mask = torch.zeros(SOURCE.shape[:3])
    mask[:, rows, columns] = 1
    return mask


def fill_masked(image, mask, value=0.2):
    return image.masked_fill(mask[..., None] > 0, value)


MASK = make_mask(slice(100, 160), slice(130, 220))
SKY = LINEAR.clone()
SKY[:, :90] = torch.tensor([1.5, 1.7, 2.0])
SKY_MASK = make_mask(slice(30, 60), slice(150, 200))


@pytest.mark.parametrize("peak", [2, 50])
def test_aligned_fill_preserves_the_range(peak):
    image = peak * SOURCE**2.2
    result, *_ = call_node(
        AlignedFill, target=fill_masked(image, MASK), mask=MASK, reference=image.roll((5, 9), (1, 2))
    )
    assert compute_masked_psnr(result / peak, image / peak, MASK) > 35
    assert torch.equal(result[:, :70], image[:, :70])


def test_clip_fill_preserves_the_range():
    masks = torch.cat([make_mask(slice(100, 140), slice(40 * index, 40 * index + 30)) for index in range(1, 7)])
    frames = LINEAR.expand(6, -1, -1, -1)
    result, *_ = call_node(ClipFill, frames=fill_masked(frames, masks), mask=masks)
    assert compute_masked_psnr(result / 2, frames / 2, masks).min() > 40
    assert torch.equal(result[:, :70], frames[:, :70])


def fill_with_clipping_model(image, mask, reference=None):
    """Fill `mask` with a model that outputs `image`, clipped to [0, 1]."""
    inputs = {"mask": mask, "reference": reference, "panel_size": 256}
    layout = call_node(StitchCanvas, target=fill_masked(image, mask), **inputs)[2]
    return call_node(CropRight, canvas=call_node(StitchCanvas, target=image, **inputs)[0].clamp(0, 1), layout=layout)[0]


def test_fill_in_a_bright_sky_interpolates_its_gain():
    assert torch.allclose(fill_with_clipping_model(SKY, SKY_MASK)[:, :85], SKY[:, :85], atol=0.03)


def test_fill_takes_highlights_from_the_reference():
    result = fill_with_clipping_model(LINEAR, MASK, LINEAR.roll((5, 9), (1, 2)))
    assert compute_masked_psnr(result / 2, SOURCE, MASK) > 35


def test_retained_masked_content_keeps_its_highlights():
    canvas, _, layout, *_ = call_node(StitchCanvas, target=LINEAR, mask=MASK, panel_size=256)
    assert compute_masked_psnr(call_node(CropRight, canvas=canvas, layout=layout)[0] / 2, SOURCE, MASK) > 45


def test_removed_highlight_is_not_restored():
    target = fill_masked(SKY, make_mask(slice(40, 50), slice(170, 180)), 9)
    canvas, _, layout, *_ = call_node(StitchCanvas, target=target, mask=SKY_MASK, panel_size=256)
    assert call_node(CropRight, canvas=canvas, layout=layout)[0].max() < 2.05


def test_crop_right_preserves_unclipped_model_output():
    canvas, mask, layout, *_ = call_node(StitchCanvas, target=SOURCE, mask=MASK, panel_size=256)
    result, _ = call_node(CropRight, canvas=fill_masked(canvas, mask, 3), layout=layout)
    assert result[MASK > 0].mean() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("maximum", [1, 2])
@pytest.mark.parametrize("mask", [None, make_mask(slice(80, 180), slice(100, 250))])
def test_paste_edit_preserves_the_range_around_an_edit(maximum, mask):
    expected = fill_masked(LINEAR, MASK)
    result, weight = call_node(PasteEdit, original=LINEAR, result=expected.clamp(max=maximum), mask=mask)
    assert compute_psnr(result / 2, expected / 2) > 45
    assert torch.equal(result[weight == 0], LINEAR[weight == 0])


def test_paste_edit_interpolates_the_gain_over_a_removed_object():
    result, _ = call_node(PasteEdit, original=fill_masked(SKY, SKY_MASK), result=SKY.clamp(max=1))
    assert torch.allclose(result[:, :85], SKY[:, :85], atol=0.05)


def test_paste_edit_applies_a_global_grade_to_highlights():
    result, _ = call_node(PasteEdit, original=LINEAR, result=0.75 * LINEAR.clamp(max=1))
    assert compute_psnr(result / 2, 0.75 * SOURCE) > 35


def test_merge_tiles_preserves_the_range():
    tiles, _, tiling, _ = call_node(SplitTiles, image=LINEAR, panel_size=128)
    result = call_node(MergeTiles, tiles=[0.98 * tile.clamp(0, 1) for tile in tiles], tiling=[tiling])
    assert compute_psnr(result / 2, SOURCE) > 45


def test_restore_photo_preserves_the_range_of_background_and_subject():
    subject = torch.nn.functional.pad(torch.tensor([1.8, 1.2, 0.4, 1]).expand(1, 40, 40, 4), (0, 0, 2, 2, 2, 2))
    crop, _, staging = call_node(PlaceOnPhoto, image=subject, background=LINEAR, scale=0.2, panel_size=256)
    result, alpha, *_ = call_node(RestorePhoto, image=crop.clamp(0, 1), staging=staging)
    assert torch.allclose(result[alpha == 1], subject[0, 20, 20, :3], atol=0.01)
    assert torch.equal(result[alpha == 0], LINEAR[alpha == 0])


def test_extension_preserves_the_range_and_continues_highlights():
    canvas, _, placement = call_node(PlaceSubject, image=SKY, width=256, height=128, scale=1, x=0, overlap=0)
    canvas = torch.cat([canvas[:, :, :192], canvas[:, :, 128:192].flip(2)], 2)
    result, alpha = call_node(RestoreSubject, image=canvas.clamp(0, 1), placement=placement)
    assert torch.equal(result[alpha == 1], SKY.flatten(0, 2))
    assert torch.allclose(result[:, :60, 384:], SKY[0, 0, 0], atol=0.1)


def test_restored_cutout_preserves_the_range():
    canvas, _, placement = call_node(PlaceSubject, image=LINEAR, subject_mask=MASK, width=128, height=128)
    result, alpha = call_node(RestoreSubject, image=canvas, placement=placement)
    assert torch.equal(result[alpha == 1], LINEAR[MASK == 1])


@pytest.mark.parametrize("wall_level", [0.85, 0.92])
def test_highlight_removed_from_a_bright_wall_leaves_no_ghost(wall_level):
    expected = fill_masked(LINEAR, make_mask(slice(40, 220), slice(70, 280)), wall_level)
    original = fill_masked(expected, make_mask(slice(110, 150), slice(140, 210)), 2)
    layout = call_node(StitchCanvas, target=original, mask=MASK, panel_size=256)[2]
    canvas = call_node(StitchCanvas, target=expected, mask=MASK, panel_size=256)[0]
    filled = call_node(CropRight, canvas=canvas, layout=layout)[0]
    pasted = call_node(PasteEdit, original=original, result=expected.clamp(max=1))[0]
    for result in (filled, pasted):
        assert result[:, 115:145, 145:205].mean() == pytest.approx(wall_level, abs=0.02)


def test_area_slightly_above_1_in_a_model_output_is_preserved():
    result, _ = call_node(PasteEdit, original=SOURCE, result=fill_masked(SOURCE, MASK, 1.15))
    assert result[:, 110:150, 140:210].mean() == pytest.approx(1.15, abs=0.02)


def test_one_overshooting_pixel_does_not_discard_the_highlights():
    edited = fill_masked(SKY, MASK).clamp(max=1)
    edited[0, 200, 300] = 1.35
    tiles, _, tiling, _ = call_node(SplitTiles, image=SKY, panel_size=128)
    tiles = [tile.clone() for tile in tiles]
    tiles[-1][0, 100, 100] = 1.35
    for result in (
        call_node(PasteEdit, original=SKY, result=edited)[0],
        call_node(MergeTiles, tiles=tiles, tiling=[tiling]),
    ):
        assert torch.allclose(result[:, :80], SKY[:, :80], atol=0.05)
