"""Masks with noise or mixed opacities, and images with a stray line on their border."""

import pytest
import torch

from easel.harness.calls import call_node
from easel.harness.images import load_stereo_motorcycle
from easel.nodes.fill.aligned import AlignedFill
from easel.nodes.fill.canvas import StitchCanvas
from easel.nodes.scene import PlaceSubject, RestoreSubject

IMAGE, _, REFERENCE = (tensor[:, 60:360, 240:640] for tensor in load_stereo_motorcycle())
NOISES = {
    "continuous": lambda shape: 5 / 255 * torch.rand(shape),
    "8-bit": lambda shape: torch.randint(6, shape) / 255,
    "sparse": lambda shape: 12 / 255 * (torch.rand(shape) > 0.999),
}


def make_box_mask():
    mask = torch.zeros(IMAGE.shape[:3])
    mask[:, 120:170, 150:200] = 1
    return mask


@pytest.mark.parametrize("noise", NOISES)
def test_background_noise_in_a_mask_has_no_effect(noise):
    mask = make_box_mask()
    noisy_mask = (mask + NOISES[noise](mask.shape)).clamp(max=1)
    result, expected = (
        call_node(AlignedFill, target=IMAGE, mask=m, reference=REFERENCE)[0] for m in (noisy_mask, mask)
    )
    assert torch.equal(result, expected)


def test_mask_of_only_noise_is_empty():
    with pytest.raises(ValueError, match="`mask` is empty"):
        call_node(StitchCanvas, target=IMAGE, mask=NOISES["8-bit"](IMAGE.shape[:3]))


@pytest.mark.parametrize(("line_count", "x"), [(1, 0), (2, 0), (1, 1)])
def test_stray_border_line_is_not_continued_into_an_extension(line_count, x):
    image = 0.6 + 0.02 * torch.rand(1, 401, 601, 3)
    image[:, :, slice(line_count) if x else slice(-line_count, None)] = 0
    canvas, mask, placement = call_node(PlaceSubject, image=image, width=256, height=128, scale=1, x=x, overlap=0)
    assert canvas[mask == 0].min() > 0.59
    result, alpha = call_node(RestoreSubject, image=canvas.masked_fill(mask[..., None] > 0, 0.61), placement=placement)
    assert result[alpha == 0].min() > 0.59
    assert torch.equal(result[alpha == 1], image.flatten(0, 2))


@pytest.mark.parametrize("input_name", ["alpha", "mask", "subject_mask"])
@pytest.mark.parametrize("line_count", [1, 4])
def test_opaque_border_line_is_excluded_from_a_cutout(input_name, line_count):
    image, opacity = torch.rand(1, 401, 601, 3), torch.zeros(1, 401, 601)
    opacity[:, 100:300, 80:240] = 1
    expected = call_node(PlaceSubject, image=image, subject_mask=opacity)[0]
    opacity[..., -line_count:] = 1
    inputs = {
        "alpha": {"image": torch.cat([image, opacity[..., None]], -1)},
        "mask": {"image": image, "mask": 1 - opacity},
        "subject_mask": {"image": image, "subject_mask": opacity},
    }
    assert torch.equal(call_node(PlaceSubject, **inputs[input_name])[0], expected)


def test_thin_part_of_a_cutout_along_its_border_is_preserved():
    opacity = torch.zeros(1, 400, 200)
    opacity[:, :120], opacity[..., :3] = 1, 1  # a flag on a pole
    placement = call_node(PlaceSubject, image=torch.rand(1, 400, 200, 3), subject_mask=opacity)[2]
    assert placement[0].placement.source_box.size == (400, 200)
