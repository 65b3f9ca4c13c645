"""Restore Subject: output sizes, and the seam of an extended image."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.harness.calls import call_node
from easel.nodes.scene import PlaceSubject, RestoreSubject


def make_square_cutout(side_length):
    return torch.nn.functional.pad(torch.ones(1, side_length, side_length, 4), (0, 0, 2, 2, 2, 2))


@settings(max_examples=30)
@given(st.integers(200, 400), st.integers(200, 400), st.floats(0, 1), st.floats(0, 1))
def test_exact_size_neither_stretches_nor_crops_the_subject(width, height, x, y):
    canvas, _, placement = call_node(
        PlaceSubject, image=make_square_cutout(90), width=100, height=70, scale=0.4, x=x, y=y
    )
    result, alpha = call_node(RestoreSubject, image=canvas, placement=placement, width=width, height=height)
    side_length = 28 * max(width / 100, height / 70)
    assert result.shape == (1, height, width, 3)
    assert result[alpha > 0.999].min() > 0.99
    assert [int(alpha[0].any(axis).sum()) for axis in range(2)] == pytest.approx([side_length, side_length], abs=6)


def test_one_side_keeps_the_aspect_ratio():
    canvas, _, placement = call_node(PlaceSubject, image=make_square_cutout(50), width=128, height=72, scale=0.9)
    assert call_node(RestoreSubject, image=canvas, placement=placement, width=384)[0].shape == (1, 216, 384, 3)


def test_impossible_size_raises_before_sampling():
    *_, placement = call_node(PlaceSubject, image=make_square_cutout(50), width=128, height=72, scale=0.9)
    with pytest.raises(ValueError, match="would cut the subject"):
        RestoreSubject.check_lazy_status(None, placement, True, width=100, height=400)
    with pytest.raises(ValueError, match="limit of 256 megapixels. Lower `width`"):
        RestoreSubject.check_lazy_status(None, placement, True, width=32000)


@settings(max_examples=40)
@given(st.integers(40, 300), st.floats(0.5, 1.7), st.sampled_from([0, 0.3, 0.5, 1]), st.booleans())
def test_extension_without_overlap_keeps_every_pixel_and_the_height(height, aspect_ratio, x, upscaled):
    image = torch.rand(1, height, round(height * aspect_ratio), 3)
    canvas, _, placement = call_node(PlaceSubject, image=image, width=150, height=70, scale=1, x=x, overlap=0)
    scene = canvas.repeat_interleave(1 + upscaled, 1).repeat_interleave(1 + upscaled, 2)
    result, alpha = call_node(RestoreSubject, image=scene, placement=placement)
    assert result.shape[1] == height
    assert torch.equal(result[alpha == 1], image.flatten(0, 2))
    assert x != 0 or alpha[..., 0].all()
    assert x != 1 or alpha[..., -1].all()


def test_seam_to_a_darker_scene_is_blended():
    image = torch.full((1, 256, 256, 3), 0.5)
    canvas, mask, placement = call_node(PlaceSubject, image=image, width=128, height=64, scale=1, overlap=0)
    result, _ = call_node(RestoreSubject, image=canvas - 0.1 * mask[..., None], placement=placement)
    assert result.diff(dim=2).abs().max() < 0.01
    assert result[0, 0, 0, 0] == pytest.approx(0.4, abs=0.01)
