"""A canvas's left panel: registering, warping and selecting references."""

import pytest
import skimage.data
import torch
from torchvision.transforms.functional import InterpolationMode, rotate

from easel.harness.calls import call_node
from easel.harness.images import load_stereo_motorcycle
from easel.harness.metrics import compute_psnr
from easel.imaging.core.geometry import Size
from easel.imaging.core.resize import resize_tensor
from easel.imaging.core.transforms import get_box_center, transform_points
from easel.nodes.fill.canvas import StitchCanvas, StitchHint

LEFT, _, RIGHT = load_stereo_motorcycle()
DISPARITY = torch.from_numpy(skimage.data.stereo_motorcycle()[2]).nan_to_num(torch.nan, torch.nan)
REGION_CENTERS = [(200, 400), (330, 200), (110, 560), (340, 560)]


def stitch_canvas(reference, row=200, column=400, target=LEFT, **options):
    """Return (left panel, right panel, `ReferencePanel`, layout) for a square mask at (`row`, `column`)."""
    mask = torch.zeros(1, 500, 741)
    mask[:, row - 20 : row + 20, column - 20 : column + 20] = 1
    canvas, _, layout, *_ = call_node(
        StitchCanvas, target=target, mask=mask, reference=reference, panel_size=128, **options
    )
    return *canvas.chunk(2, 2), layout.targets[0].views[0], layout


def rotate_image(image, degrees):
    return rotate(image.movedim(-1, 1), degrees, InterpolationMode.BILINEAR).movedim(1, -1)


@pytest.mark.parametrize(("row", "column"), REGION_CENTERS)
def test_homography_matches_the_ground_truth_disparity(row, column):
    view = stitch_canvas(RIGHT, row, column)[2]
    x, y = transform_points(view.homography, get_box_center(view.region_box))
    expected_x = column - DISPARITY[row - 20 : row + 20, column - 20 : column + 20].nanmedian()
    assert view.is_warped
    assert abs(x - expected_x) < 12
    assert abs(y - row) < 3


@pytest.mark.parametrize(("degrees", "scale"), [(12, 1), (0, 3), (-100, 2), (180, 1)])
def test_rotated_scaled_darker_reference_is_warped_onto_the_target(degrees, scale):
    reference = 0.6 * resize_tensor(rotate_image(LEFT, degrees)[0], Size(500 * scale, 741 * scale)).clamp(0, 1)[None]
    left, right, *_ = stitch_canvas(reference)
    assert compute_psnr(left / 0.6, right) > 27 > compute_psnr(left.roll(1, 2) / 0.6, right)


def test_reference_hint_is_warped_with_its_reference():
    reference = rotate_image(LEFT, 40)
    left, *_, layout = stitch_canvas(reference)
    hint = call_node(
        StitchHint, hint=LEFT, layout=layout, reference_hint=resize_tensor(reference[0], Size(1000, 1482))[None]
    )
    assert compute_psnr(hint.chunk(2, 2)[0], left) > 30


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "rocket", "immunohistochemistry"])
def test_unrelated_reference_is_not_warped(name):
    image = torch.from_numpy(getattr(skimage.data, name)())[None] / 255
    assert not any(stitch_canvas(image, *center)[2].is_warped for center in REGION_CENTERS[:2])


def test_reference_is_not_warped_without_features_or_zoom():
    assert not stitch_canvas(torch.full((1, 600, 900, 3), 0.4))[2].is_warped
    assert not stitch_canvas(RIGHT, zoom=False)[2].is_warped


def test_matching_ignores_masked_pixels():
    corrupted = LEFT.clone()
    corrupted[:, 180:220, 380:420] = torch.rand(40, 40, 3)
    assert torch.equal(stitch_canvas(RIGHT, target=corrupted)[0], stitch_canvas(RIGHT)[0])


def test_paired_batches_assign_one_reference_to_each_target():
    targets, references = (
        torch.linspace(*ends, 10).view(10, 1, 1, 1).expand(10, 64, 64, 3) for ends in ((0, 0.4), (0.6, 1))
    )
    inputs = {"target": targets, "mask": torch.ones(64, 64), "reference": references, "panel_size": 64}
    canvas = call_node(StitchCanvas, **inputs, reference_2=torch.full((1, 64, 64, 3), 0.5), paired=True)[0]
    assert torch.equal(canvas[::2], torch.cat([references, targets], 2))
    assert (canvas[1::2, :, :64] == 0.5).all()
    with pytest.raises(ValueError, match="10 references, past the limit of 8.*turn `paired` on"):
        call_node(StitchCanvas, **inputs)
    with pytest.raises(ValueError, match="`target` has 10 images but `reference` has 3"):
        call_node(StitchCanvas, **inputs | {"reference": references[:3]}, paired=True)


def test_unrelated_reference_is_unused_unless_cut_out_or_all_are_unrelated():
    coffee, rocket = (torch.from_numpy(load())[None] / 255 for load in (skimage.data.coffee, skimage.data.rocket))
    mask = load_stereo_motorcycle()[1]

    def get_used_flags(**references):
        return call_node(StitchCanvas, target=LEFT, mask=mask, **references)[2].targets[0].is_view_used

    assert get_used_flags(reference=coffee, reference_2=0.5 * RIGHT, reference_3=RIGHT) == (False, True, True)
    assert get_used_flags(reference=coffee, reference_2=rocket) == (True, True), (
        "neither matches the scene, so both are used"
    )
    cutout_mask = torch.nn.functional.pad(torch.zeros(1, 200, 300), (150, 150, 100, 100), value=1)
    assert get_used_flags(reference=RIGHT, reference_2=coffee, cutout_mask_2=cutout_mask) == (True, True)
