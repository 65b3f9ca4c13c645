"""Clip Fill's treatment of masks: margins, repair of a segmenter's faults, and the report."""

from functools import cache

import cv2
import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.harness.calls import call_node
from easel.harness.synthetic_video import make_moving_masks, render_handheld_video
from easel.imaging.core.geometry import Box, Size
from easel.imaging.core.masks import InpaintRegion
from easel.imaging.core.morphology import dilate_mask, erode_mask
from easel.imaging.pipelines.video_fill.margins import PackedRegion, estimate_margin
from easel.imaging.pipelines.video_fill.mask_repair import Template, locate_template
from easel.imaging.pipelines.video_fill.report import format_frame_ranges
from easel.nodes.fill.video import ClipFill

SIZE, FRAME_COUNT = Size(108, 192), 12
STATIC_MASKS = make_moving_masks(SIZE, FRAME_COUNT, 0.4, 0.4, 0.5)[:1].repeat(FRAME_COUNT, 1, 1)
MOVING_MASKS = make_moving_masks(SIZE, FRAME_COUNT, 0.25, 0.55, 0.5)


@cache
def render_background():
    return render_handheld_video(skimage.data.coffee(), SIZE, FRAME_COUNT, pan=0.3)


def paint_object(object_masks):
    """Return frames with a textured blue object, a color that the background lacks."""
    texture = torch.from_numpy(skimage.data.gravel()[: SIZE.height, : SIZE.width, None]) / 255
    return torch.where(object_masks[..., None] > 0, torch.tensor([0, 0.1, 0.85]) + 0.1 * texture, render_background())


def find_frames_with_object(frames):
    return (frames[..., 2] - frames[..., 0] > 0.25).flatten(1).any(1).nonzero()[:, 0].tolist()


def drop_mask(masks):
    masks[5:8] = 0


def leave_stray_pixel(masks):
    masks[5] = 0
    masks[5, 3, 3] = 1


def halve_mask(masks):
    masks[5, 54:] = 0


def halve_last_mask(masks):
    masks[-1, 54:] = 0


def displace_mask(masks):
    masks[5] = masks[5].roll(70, 1)


def saturate_masks(masks):
    masks[5:7] = 1


def cut_gaps(masks):
    for mask in masks[1::3]:
        y, x = mask.nonzero().float().mean(0).int().tolist()
        mask[y - 3 : y + 4, x - 3 : x + 4] = 0


@pytest.mark.parametrize("object_masks", [STATIC_MASKS, MOVING_MASKS], ids=["static", "moving"])
@pytest.mark.parametrize(
    ("add_fault", "expected_frames"),
    [
        (drop_mask, "frames 5 to 7"),
        (leave_stray_pixel, "frame 5"),
        (halve_mask, "frame 5"),
        (halve_last_mask, "frame 11"),
        (displace_mask, "frame 5"),
        (saturate_masks, "frames 5 to 6"),
        (cut_gaps, "frames 1, 4, 7, 10"),
    ],
)
def test_a_faulty_mask_is_repaired_and_reported(object_masks, add_fault, expected_frames):
    masks = object_masks.clone()
    add_fault(masks)
    frames, _, report = call_node(ClipFill, frames=paint_object(object_masks), mask=masks)
    assert find_frames_with_object(frames) == []
    assert f"The mask was repaired in {expected_frames}." in report


def test_one_of_two_objects_is_repaired_in_the_frame_that_loses_it():
    object_masks = STATIC_MASKS + make_moving_masks(SIZE, FRAME_COUNT, 0.8, 0.9, 0.3)
    masks = object_masks.clone()
    masks[5] = STATIC_MASKS[5]
    assert find_frames_with_object(call_node(ClipFill, frames=paint_object(object_masks), mask=masks)[0]) == []


@pytest.mark.parametrize("object_masks", [STATIC_MASKS, MOVING_MASKS], ids=["static", "moving"])
def test_frames_before_the_first_mask_are_unchanged_and_not_used_as_sources(object_masks):
    masks, originals = object_masks.clone(), paint_object(object_masks)
    masks[:6] = 0
    frames, _, report = call_node(ClipFill, frames=originals, mask=masks)
    assert find_frames_with_object(frames[6:]) == []
    assert torch.equal(frames[:6], originals[:6])
    assert "unmasked, in frames 0 to 5." in report


def test_frames_in_which_a_loosely_masked_object_is_absent_are_not_repaired():
    object_masks, masks = STATIC_MASKS.clone(), torch.max_pool2d(STATIC_MASKS, 21, 1, 10)
    object_masks[5:8] = masks[5:8] = 0
    frames, _, report = call_node(ClipFill, frames=paint_object(object_masks), mask=masks)
    assert torch.equal(frames[5:8], render_background()[5:8])
    assert len(report.splitlines()) == 1


def test_a_mask_that_is_three_pixels_too_tight_leaves_no_outline():
    masks = torch.from_numpy(np.stack([erode_mask(mask, 3) for mask in MOVING_MASKS.numpy()]))
    assert find_frames_with_object(call_node(ClipFill, frames=paint_object(MOVING_MASKS), mask=masks)[0]) == []


def test_the_default_margins_keep_the_pixels_around_exactly_masked_text():
    mask = np.zeros(SIZE, np.uint8)
    cv2.putText(mask, "Subtitle", (30, 90), cv2.FONT_HERSHEY_SIMPLEX, 0.9, 255, 2)
    mask = torch.from_numpy(mask > 0).float()[None]
    frames = call_node(ClipFill, frames=paint_object(mask), mask=mask)[0]
    assert torch.equal(frames[:, mask[0] == 0], render_background()[:, mask[0] == 0])


def test_a_faint_halo_around_an_exact_mask_gets_a_margin():
    rgb = np.repeat(skimage.data.gravel()[:80, :300, None], 3, 2).astype(np.float32) / 400
    mask = np.pad(np.ones((4, 260), bool), ((38, 38), (20, 20)))
    rgb[mask] = 1
    assert estimate_margin([rgb], mask) == 0
    rgb[dilate_mask(mask, 2) & ~mask] += 0.06
    assert estimate_margin([rgb], mask) >= 2


def test_a_grow_above_the_default_is_applied_in_full():
    frames = call_node(ClipFill, frames=paint_object(STATIC_MASKS), mask=STATIC_MASKS, grow=12, blend=0)[0]
    is_changed = (frames != render_background()).any(-1).any(0)
    assert is_changed[dilate_mask(STATIC_MASKS[0].numpy() > 0, 11)].all()


@settings(max_examples=25)
@given(st.integers(0, 400), st.integers(0, 5), st.integers(6, 20))
def test_the_margin_covers_the_object(offset, tightness, radius):
    rgb = skimage.data.coffee()[150:230, offset : offset + 80].astype(np.float32) / 255
    mask = cv2.circle(np.zeros((80, 80), np.uint8), (40, 40), radius, 1, -1) > 0
    rgb[dilate_mask(mask, tightness)] = 0, 0.5, 1
    assert estimate_margin([rgb], mask) >= tightness


@settings(max_examples=25)
@given(st.integers(-24, 24), st.integers(-24, 24))
def test_a_template_is_located_at_any_shift_in_the_search_radius(dy, dx):
    rgb, box = render_background()[0].numpy(), Box(40, 80, 70, 110)
    template = Template(box, rgb[box.slices], np.tri(30, dtype=bool))
    assert locate_template(template, np.roll(rgb, (dy, dx), (0, 1))) == (dy, dx)


@given(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=20))
def test_packing_keeps_which_weights_are_zero_and_one(values):
    weight = np.array([values], np.float32)
    unpacked = PackedRegion.from_region(InpaintRegion(Box(0, 0, *weight.shape), weight, weight > 0)).unpack_region()
    assert np.array_equal(unpacked.weight == 0, weight == 0)
    assert np.array_equal(unpacked.weight == 1, weight == 1)
    assert np.allclose(unpacked.weight, weight, 0, 1 / 255 + 1e-6)


def test_a_long_list_of_frames_is_shortened():
    assert format_frame_ranges(range(0, 40, 2)).endswith("20, 22 and 8 more")
