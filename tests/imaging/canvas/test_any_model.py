"""Stitch Canvas and Crop Right around a model that takes only the target's crop."""

import pytest
import torch
from torchvision.transforms.functional import InterpolationMode, affine

from easel.harness.calls import call_node, run_fill
from easel.harness.images import load_stereo_motorcycle
from easel.harness.metrics import compute_masked_psnr
from easel.imaging.core.geometry import Size
from easel.imaging.core.resize import resize_tensor
from easel.nodes.fill.canvas import CropRight, StitchCanvas
from easel.nodes.fill.sampling import LeftRefillAttention

IMAGE, MASK, REFERENCE = load_stereo_motorcycle()


def test_crop_and_reference_outputs_are_the_canvas_halves():
    inputs = {"target": IMAGE, "mask": MASK, "panel_size": 128, "reference": torch.cat([REFERENCE, IMAGE])}
    canvas, mask, _, crop, crop_mask, references = call_node(StitchCanvas, **inputs)
    assert len(crop) == 1
    assert torch.equal(torch.cat([references, crop.expand_as(references)], 2), canvas)
    assert torch.equal(crop_mask, mask.chunk(2, 2)[1][:1])

    single_canvas, _, _, single_crop, _, no_references = call_node(StitchCanvas, **inputs | {"reference": None})
    assert torch.equal(single_canvas, crop)
    assert torch.equal(single_crop, crop)
    assert no_references is None


@pytest.mark.parametrize("reference", [None, REFERENCE], ids=["without reference", "with reference"])
@pytest.mark.parametrize("scales", [(1, 1), (1.7, 1.7), (2.1, 1.9)])
def test_crop_with_zoom_shift_and_color_cast_is_registered_to_the_target(reference, scales):
    expected = IMAGE.where(MASK[..., None] == 0, IMAGE.flip(-1))
    layout = call_node(StitchCanvas, target=IMAGE, mask=MASK, reference=reference, panel_size=384)[2]
    crop = call_node(StitchCanvas, target=expected, mask=MASK, panel_size=384)[3][0]
    crop = resize_tensor(crop, Size(*(round(length * s) for length, s in zip(crop.shape, scales, strict=False))))
    crop = affine(crop.movedim(-1, 0), 0, [5, -3], 1.03, [0], InterpolationMode.BILINEAR).movedim(0, -1)
    result, weight = call_node(CropRight, canvas=(crop * torch.tensor([0.9, 0.95, 0.97]) + 0.02)[None], layout=layout)
    assert compute_masked_psnr(result, expected, MASK) > 27
    assert torch.equal(result[weight == 0], IMAGE[weight == 0])


def test_leftrefill_sampler_inpaints_without_a_reference(miniature, scene):
    target, mask, _ = scene
    difference = (run_fill(miniature.build_fill_job(target, mask, None), steps=2) - target).abs().amax(-1)
    assert difference[mask > 0].mean() > 0.02
    assert difference.min() == 0


def test_attention_map_without_a_reference_raises(miniature, scene):
    with pytest.raises(ValueError, match="no reference to draw the map on"):
        call_node(LeftRefillAttention, **miniature.build_fill_job(*scene[:2], None))
