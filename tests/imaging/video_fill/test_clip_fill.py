"""The Clip Fill node, on small videos with a known ground truth."""

import re
from functools import cache

import comfy.model_management
import comfy.utils
import cv2
import numpy as np
import pytest
import skimage.data
import torch

from easel.harness.calls import call_node
from easel.harness.fill_evaluation import make_hole_mask
from easel.harness.median_fill import fill_with_temporal_median
from easel.harness.metrics import compute_masked_psnr
from easel.harness.real_footage import OverlaidClip, fill_with_telea
from easel.harness.synthetic_video import (
    SyntheticVideo,
    compute_warping_error_ratio,
    load_motorcycle_scene,
    make_logo_mask,
    make_moving_masks,
    render_handheld_video,
)
from easel.imaging.core.dynamic_range import ToneCurve
from easel.imaging.core.geometry import Size
from easel.imaging.core.masks import build_inpaint_region
from easel.imaging.core.resize import resize_tensor
from easel.imaging.pipelines.video_fill.frame_reader import FrameReader
from easel.imaging.pipelines.video_fill.masked_video import MaskedVideo
from easel.nodes.fill.video import ClipFill

SIZE, FRAME_COUNT = Size(144, 256), 24
MOVING_MASKS, STATIC_MASK = make_moving_masks(SIZE, FRAME_COUNT), make_hole_mask(SIZE, 0.5, 0.5, 0.2)


@cache
def render_shot(name="coffee", frame_count=FRAME_COUNT, **camera):
    return render_handheld_video(getattr(skimage.data, name)(), SIZE, frame_count, **camera)


def run_fill(video, **inputs):
    return call_node(ClipFill, frames=video.frames, mask=video.mask, **inputs)[:2]


def compute_unsure_fraction(unsure, mask):
    return float((unsure * mask).mean() / mask.mean())


@pytest.mark.parametrize("mask", [MOVING_MASKS, make_logo_mask(SIZE)], ids=["moving", "logo"])
def test_a_handheld_pan_is_restored_without_flicker_and_only_inside_the_regions(mask):
    video = SyntheticVideo(render_shot(pan=-1.3), mask)
    frames, unsure = run_fill(video, grow=4, blend=8)
    psnr = video.compute_frame_psnr(frames)
    assert psnr.mean() > 35
    assert psnr.min() > 30
    assert compute_unsure_fraction(unsure, mask) < 0.01
    assert compute_warping_error_ratio(frames, video)[0] < 1.2
    for result, original, frame_mask in zip(frames, video.frames, mask.expand(FRAME_COUNT, -1, -1), strict=True):
        region, is_changed = build_inpaint_region(frame_mask.numpy(), SIZE, 4, 8), (result != original).any(-1).numpy()
        is_changed[region.box.slices] &= region.weight == 0
        assert not is_changed.any()


def test_with_parallax_it_beats_a_temporal_median_of_homography_warps():
    image, scene = load_motorcycle_scene()
    masks = make_moving_masks(SIZE, FRAME_COUNT, 0.25, 0.75)
    video = SyntheticVideo(render_handheld_video(image, SIZE, FRAME_COUNT, scene, seed=3), masks)
    frames, baseline = run_fill(video)[0], fill_with_temporal_median(video.frames, video.mask, radius=12)
    assert video.compute_frame_psnr(frames).mean() > video.compute_frame_psnr(baseline).mean() + 3
    assert compute_warping_error_ratio(frames, video)[0] < 1.2


def test_a_sudden_change_of_exposure_and_position_is_not_a_cut():
    ground_truth = render_shot(pan=0).clone()
    ground_truth[12:] = ground_truth[12:].roll(45, 2) * torch.tensor([0.6, 0.55, 0.45])
    video = SyntheticVideo(ground_truth, make_logo_mask(SIZE))  # only frames across the change show the background
    frames, unsure = run_fill(video, grow=2)
    assert video.compute_frame_psnr(frames).min() > 30
    assert not unsure.any()


def test_neither_frames_nor_a_reference_are_used_across_a_cut():
    mask = torch.cat([STATIC_MASK * 0] * 4 + [STATIC_MASK] * 12)
    video = SyntheticVideo(torch.cat([render_shot(pan=0)[:8], render_shot("chelsea", 8, pan=0)]), mask)
    frames, unsure = run_fill(video)
    assert torch.equal(frames[:4], video.frames[:4])
    assert video.compute_frame_psnr(frames)[4:8].min() > 33
    assert not unsure[:8].any()
    assert compute_unsure_fraction(unsure[8:], STATIC_MASK) > 0.95
    frames_with_reference, unsure = run_fill(video, reference=video.ground_truth[10:11])
    assert video.compute_frame_psnr(frames_with_reference)[8:].min() > 33
    assert not unsure.any()
    assert torch.allclose(frames_with_reference[:8], frames[:8], atol=1e-5)


def test_one_distant_unmasked_frame_fills_the_whole_shot():
    mask = STATIC_MASK.repeat(130, 1, 1)
    mask[3] = 0
    video = SyntheticVideo(render_shot(pan=0)[torch.arange(130) % 2], mask)
    frames, unsure = run_fill(video, blend=0)
    assert video.compute_frame_psnr(frames)[4:].min() > 33
    assert not unsure.any()


def test_one_painted_frame_fills_the_whole_shot():
    video = SyntheticVideo(render_shot(frame_count=44, pan=0.1), STATIC_MASK)
    frames, unsure = run_fill(video)
    assert compute_unsure_fraction(unsure, STATIC_MASK) > 0.9
    assert (frames[..., 2] - frames[..., 1]).max() < 0.3  # none of the masked magenta remains
    painted_frame = torch.where(unsure[:1, ..., None] > 0, video.ground_truth[:1], frames[:1])
    frames, unsure = run_fill(video, reference=painted_frame)
    assert video.compute_frame_psnr(frames).min() > 30
    assert not unsure.any()
    assert compute_warping_error_ratio(frames, video)[0] < 1.2


def test_an_unobserved_region_is_synthesized_with_detail_and_without_flicker():
    clip = OverlaidClip(render_shot(frame_count=44, pan=0.1).numpy(), STATIC_MASK.expand(44, -1, -1).numpy() > 0)
    video = SyntheticVideo(torch.from_numpy(clip.ground_truth), STATIC_MASK)
    frames = run_fill(video)[0]
    assert clip.compute_detail_ratio(frames) > 0.4
    assert compute_warping_error_ratio(frames, video)[1] < 1.3


def test_a_clean_plate_may_differ_in_size_rotation_and_color():
    matrix = cv2.getRotationMatrix2D((300, 200), 12, 1)
    rotated = cv2.warpAffine(skimage.data.coffee(), matrix, (600, 400), flags=cv2.INTER_CUBIC)
    plate = (torch.from_numpy(rotated)[None] / 255) ** 1.2 * torch.tensor([0.7, 0.8, 0.9])
    video = SyntheticVideo(render_shot(pan=0)[:6], STATIC_MASK)
    frames, unsure = run_fill(video, reference=plate)
    assert video.compute_frame_psnr(frames).min() > 29
    assert not unsure.any()


def test_a_references_transparent_pixels_are_not_used():
    video, cutout_mask = SyntheticVideo(render_shot(pan=0)[:6], STATIC_MASK), torch.zeros(1, *SIZE)
    cutout_mask[:, :, 128:150] = 1
    plate = torch.where(cutout_mask[..., None] > 0, torch.tensor([0.0, 0, 1]), video.ground_truth[:1])
    frames, unsure = run_fill(video, reference=plate, cutout_mask=cutout_mask)
    assert unsure[:, 72, 139].all()
    assert not unsure[:, 72, 112].any()
    assert frames[:, 72, 139, 2].max() < 0.8


@pytest.mark.parametrize("rows", [slice(126, 140), slice(108, 136)], ids=["on the bar", "across its edge"])
def test_letterbox_bars_stay_black_and_are_not_used_as_sources(rows):
    ground_truth = render_shot().transpose(1, 2)[:, 56:200].clone()  # the pan becomes a tilt
    mask = torch.zeros(1, 144, 144)
    ground_truth[:, :20], ground_truth[:, -20:], mask[:, rows, 40:100] = 16 / 255, 16 / 255, 1
    video = SyntheticVideo(ground_truth, mask)
    frames, unsure = run_fill(video, grow=2, blend=4)
    assert torch.allclose(frames[:, -20:], ground_truth[:, -20:])
    assert not unsure[:, -20:].any()
    assert video.compute_frame_psnr(frames).median() > 33


def test_a_dark_gradient_is_not_a_letterbox():
    frames = render_shot(pan=0) * torch.linspace(-0.5, 1.5, SIZE.height).clamp(0, 1)[:, None, None]
    assert MaskedVideo(FrameReader(frames, ToneCurve(1)), [[]] * FRAME_COUNT).content_box.size == frames.shape[1:3]


def render_passing_object(frame_count):
    """Return a static shot across which a textured square moves by 5 pixels a frame, and that square's masks."""
    frames, masks = render_shot(pan=0, shake=0)[:frame_count].clone(), torch.zeros(frame_count, *SIZE)
    square = torch.from_numpy(skimage.data.astronaut()[40:200:2, 140:300:2]) / 255
    for index in range(frame_count):
        window = index, slice(30, 110), slice(50 + 5 * index, 130 + 5 * index)
        frames[window], masks[window] = square, 1
    return frames, masks


def make_subtitle_mask():
    mask = np.zeros(SIZE, np.uint8)
    cv2.putText(mask, "A subtitle", (50, 80), cv2.FONT_HERSHEY_SIMPLEX, 0.9, 255, 2)
    return torch.from_numpy(mask > 0).float()[None]


@pytest.mark.parametrize("mask", [make_subtitle_mask(), make_hole_mask(SIZE, 0.5, 0.5, 0.1)], ids=["subtitle", "logo"])
def test_an_object_that_passes_behind_the_mask_is_kept(mask):
    ground_truth, object_masks = render_passing_object(12)
    video = SyntheticVideo(ground_truth, mask)
    psnr, baseline_psnr = (
        compute_masked_psnr(frames, ground_truth, mask * object_masks)[3:9].mean()
        for frames in (run_fill(video)[0], fill_with_telea(video.frames, mask))
    )
    assert psnr > baseline_psnr + 5


def test_a_fast_pan_is_restored_from_its_first_frame():
    image = torch.from_numpy(skimage.data.rocket()[200:344]) / 255
    video = SyntheticVideo(torch.stack([image[:, 40 * index :][:, :256] for index in range(8)]), STATIC_MASK)
    assert video.compute_frame_psnr(run_fill(video)[0]).min() > 40


def test_the_report_names_the_shots_and_the_most_unsure_frame():
    mask = torch.cat([MOVING_MASKS[::6], STATIC_MASK, make_hole_mask(SIZE, 0.5, 0.5, 0.3)])
    video = SyntheticVideo(torch.cat([render_shot(pan=0)[:4], render_shot("chelsea", 8, pan=0)[:2]]), mask)
    first_line, second_line = call_node(ClipFill, frames=video.frames, mask=mask)[2].splitlines()
    assert first_line == "Shot 1, frames 0 to 3: all of the fill is sure."
    assert re.fullmatch(r"Shot 2, frames 4 to 5: \d+% of the fill is unsure, in frames 4 to 5. Frame 5 .*", second_line)


def test_a_thin_region_across_the_maximum_width_is_filled():
    frames, mask = torch.full((2, 24, 16000, 3), 0.5), torch.zeros(1, 24, 16000)
    mask[:, 11:13] = 1
    result, *_ = call_node(ClipFill, frames=frames.masked_fill(mask[..., None] > 0, 1), mask=mask, grow=0, blend=2)
    assert torch.allclose(result, frames, atol=0.01)


def test_a_moving_occluder_in_the_sources_is_rejected():
    ground_truth = render_shot(pan=0).clone()
    for index, frame in enumerate(ground_truth):
        frame[50:100, 10 * index : 10 * index + 16] = torch.tensor([0.1, 0.9, 0.9])
    video = SyntheticVideo(ground_truth, MOVING_MASKS)
    disjoint_indices = torch.tensor([*range(7), *range(19, 24)])  # under the mask, the occluder is removed too
    assert video.compute_frame_psnr(run_fill(video)[0])[disjoint_indices].min() > 30


def test_half_precision_rgba_with_two_regions_and_a_smaller_mask_is_filled():
    mask = torch.maximum(
        make_moving_masks(SIZE, FRAME_COUNT, 0.3, 0.05, 0.2), make_moving_masks(SIZE, FRAME_COUNT, 0.95, 0.7, 0.2)
    )
    video = SyntheticVideo(render_shot(pan=0), mask)
    rgba = torch.cat([video.frames.masked_fill(mask[..., None] > 0, torch.nan), 1 - mask[..., None]], -1).half()
    frames, *_ = call_node(ClipFill, frames=rgba, mask=torch.max_pool2d(mask, 2), grow=2, blend=4)
    assert frames.dtype == torch.half
    assert (frames[..., 3] == 1).all()
    assert video.compute_frame_psnr(frames[..., :3]).min() > 30


def test_a_textureless_scene_is_filled():
    video = SyntheticVideo(0.6 + 0.004 * torch.randn(8, *SIZE, 3), MOVING_MASKS[::3])
    frames, unsure = run_fill(video)
    assert video.compute_frame_psnr(frames).min() > 40
    assert not unsure.any()


@pytest.mark.parametrize(("frame_count", "size"), [(1, SIZE), (3, Size(1, 2)), (3, Size(9, 700)), (2, Size(701, 333))])
def test_an_unobserved_corner_region_is_finite_and_unsure_at_any_size(frame_count, size):
    frames = resize_tensor(render_shot()[0], size).clamp(0, 1).expand(frame_count, -1, -1, -1)
    mask = torch.zeros(1, *size)
    mask[:, -1 - size.height // 8 :, -1 - size.width // 8 :] = 1
    result, unsure, _ = call_node(ClipFill, frames=frames, mask=mask, grow=0, blend=1)
    assert result.isfinite().all()
    assert torch.equal(unsure, mask.expand(frame_count, -1, -1))


def test_progress_increases_to_its_maximum(monkeypatch):
    values = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, *_, **__: values.append(value))
    run_fill(SyntheticVideo(render_shot()[:6], MOVING_MASKS[:6]))
    assert values == sorted(values)
    assert values[0] < 100
    assert values[-1] == 1000


def test_cancellation_raises():
    video = SyntheticVideo(render_shot()[:6], MOVING_MASKS[:6])
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run_fill(video)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"mask": torch.zeros(1, 64, 64)}, "`mask` is empty"),
        ({"mask": torch.ones(1, *SIZE)}, "covers every frame"),
        ({"mask": torch.ones(1, 50, 50)}, "a different shape"),
        ({"mask": MOVING_MASKS[:2]}, "`frames` has 3 images but `mask` has 2"),
        ({"frames": torch.zeros(1, *SIZE, 3), "mask": MOVING_MASKS[:2]}, "`mask` has 2"),
        ({"frames": torch.full((3, *SIZE, 3), torch.nan)}, "`frames` holds NaN"),
        ({"frames": torch.zeros(1, 1, 16001, 3)}, "limit of 16000"),
        ({"reference": torch.rand(9, 8, 8, 3)}, "limit of 8"),
        ({"reference": torch.from_numpy(skimage.data.chelsea())[None] / 255}, "matches no shot"),
    ],
)
def test_invalid_input_raises_a_specific_error(inputs, message):
    with pytest.raises(ValueError, match=message):
        call_node(ClipFill, **{"frames": render_shot()[:3], "mask": STATIC_MASK} | inputs)
