from dataclasses import replace
from functools import cache

import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.harness.calls import call_node
from easel.harness.miniature.studio import render_product
from easel.harness.shadow_evaluation import SIMULATED_MODELS, ShadowTrial, add_color_cast, compute_detail_retention
from easel.harness.synthetic_edits import make_ellipse_mask, select_distant_pixels
from easel.imaging.core.geometry import Size
from easel.imaging.core.resize import resize_tensor
from easel.nodes.shadow_transfer import PlaceOnPhoto, RestorePhoto

BALL_ON_GRAVEL, BALL_ON_TILES = 12, 15


@cache
def create_trial(seed):
    return ShadowTrial(render_product(seed, Size(400, 480), other_floor=True), 192)


def make_disk_cutout(side_length=40):
    image = torch.rand(1, side_length, side_length, 4)
    image[..., 3] = make_ellipse_mask(Size(side_length, side_length), 0.5, 0.5, 0.45)
    return image


@pytest.mark.parametrize(("model", "min_psnr"), list(zip(SIMULATED_MODELS, (35, 35, 35, 28, 28), strict=True)))
def test_the_shadow_is_transferred_onto_the_backgrounds_texture(model, min_psnr):
    trial = create_trial(BALL_ON_GRAVEL)
    result = SIMULATED_MODELS[model](trial)
    image, subject, shadow, reflection = trial.run_restore_photo(result)
    psnr, detail_retention = trial.score_shadow(image)
    assert psnr > min_psnr
    assert detail_retention > 0.9
    assert trial.score_shadow(trial.paste_upscaled_output(result))[1] < 0.5
    assert torch.equal(image[subject == 1], trial.shot.cutout_rgba[subject == 1][:, :3])
    # A resynthesized floor has dark patches, and one that touches the shadow is classified as part of it.
    distant_mask = (
        select_distant_pixels(subject > 0, 0.27)
        if "another" in model
        else select_distant_pixels(trial.changed_floor_mask | (subject > 0), 0.12)
    )
    assert distant_mask.float().mean() > 0.3
    assert torch.equal(image[distant_mask], trial.shot.background[distant_mask])
    assert torch.equal(image[subject == 0], (trial.shot.background * shadow + reflection).clamp(max=1)[subject == 0])


def test_a_reflection_is_transferred_unless_shadow_is_0():
    trial = create_trial(BALL_ON_GRAVEL)
    trial = ShadowTrial(replace(trial.shot, floor=trial.shot.background.clone()), 192)
    mirrored = trial.shot.cutout_rgba.flip(0).roll(2 * trial.staging.subject.box.bottom - 400, 0)
    trial.shot.floor.add_(0.2 * mirrored[..., :3] * mirrored[..., 3:])
    image, _, _, reflection = trial.run_restore_photo(trial.simulate_model_output(trial.shot.floor))
    assert trial.score_shadow(image)[0] > 35
    assert reflection.max() > 0.1
    image, subject, *_ = trial.run_restore_photo(trial.simulate_model_output(trial.shot.floor), shadow=0)
    assert torch.equal(image[subject == 0], trial.shot.background[subject == 0])


def test_an_unrelated_result_is_rejected():
    trial = create_trial(BALL_ON_TILES)
    result = trial.simulate_model_output(trial.shot.background)
    unrelated = resize_tensor(torch.from_numpy(skimage.data.coffee()) / 255, Size.from_image(result)).clamp(0, 1)
    with pytest.raises(ValueError, match="neither the subject nor its surroundings"):
        trial.run_restore_photo(unrelated.reshape(result.shape))


def test_a_product_with_an_entirely_opaque_mask_is_placed():
    book, floor = torch.rand(1, 20, 30, 3), torch.full((1, 64, 96, 3), 0.5)
    inputs = {"image": book, "subject_mask": torch.ones(1, 20, 30), "background": floor, "scale": 0, "panel_size": 64}
    crop, _, staging = call_node(PlaceOnPhoto, **inputs)
    image, subject, *_ = call_node(RestorePhoto, image=crop, staging=staging)
    assert torch.equal(image[subject == 1], book.flatten(0, 2))


def test_a_color_cast_alone_changes_no_background_pixel():
    trial = create_trial(BALL_ON_TILES)
    image, subject, *_ = trial.run_restore_photo(add_color_cast(trial.simulate_model_output(trial.shot.background)))
    assert torch.equal(image[subject == 0], trial.shot.background[subject == 0])


def test_a_hallucinated_object_beside_the_subject_is_excluded():
    trial = create_trial(BALL_ON_TILES)
    box = trial.staging.subject.box
    object_mask = make_ellipse_mask(Size(400, 480), (box.left - 8) / 480, (box.top + 45) / 400, 0.06)
    floor = torch.where(object_mask[..., None], torch.tensor([0.9, 0.1, 0.1]), trial.shot.floor)
    image, subject, *_ = trial.run_restore_photo(trial.simulate_model_output(floor))
    assert (image - trial.shot.floor)[object_mask & (subject == 0)].abs().mean() < 0.05


def test_a_shadow_on_a_saturated_background_is_not_a_hallucination():
    shot, red = create_trial(BALL_ON_GRAVEL).shot, torch.tensor([0.9, 0.02, 0.02])
    attenuation = (shot.floor.sum(-1) / shot.background.sum(-1))[..., None]
    trial = ShadowTrial(replace(shot, background=red.expand_as(shot.floor), floor=red * attenuation), 192)
    assert trial.score_shadow(trial.run_restore_photo(trial.simulate_model_output(trial.shot.floor))[0])[0] > 35


def test_the_shadow_follows_a_subject_that_the_model_moved():
    trial = create_trial(BALL_ON_GRAVEL)
    shot = trial.shot
    moved = torch.lerp(
        shot.background * (shot.floor / shot.background).roll(12, 1),
        *shot.cutout_rgba.roll(12, 1).tensor_split([3], -1),
    )
    result = trial.staging.resize_to_panel(moved[trial.staging.placement.source_box.slices].numpy())
    assert trial.score_shadow(trial.run_restore_photo(torch.from_numpy(result))[0])[0] > 27


def test_relighting_uses_the_models_illumination_and_preserves_lettering():
    trial = create_trial(BALL_ON_TILES)
    shot, interior = trial.shot, trial.shot.cutout_rgba[..., 3] == 1
    unlettered = torch.nn.functional.max_pool2d(shot.relit.movedim(-1, 0), 3, 1, 1).movedim(0, -1)
    result = ShadowTrial(replace(shot, relit=unlettered), 192).simulate_model_output(shot.floor, relit=True)
    images = [trial.run_restore_photo(result, relight=strength)[0] for strength in (0, 0.5, 1)]
    errors = [(image - shot.relit)[interior].abs().mean() for image in images]
    assert errors[2] < errors[1] < errors[0]
    assert errors[2] < errors[0] / 2
    assert compute_detail_retention(images[2], shot.composite_product(shot.floor, relit=True), interior) > 0.9
    assert torch.equal(images[2][shot.cutout_rgba[..., 3] == 0], images[0][shot.cutout_rgba[..., 3] == 0])


def test_a_subject_that_the_model_did_not_relight_takes_the_backgrounds_illuminant():
    white, background = make_disk_cutout(), torch.tensor([0.9, 0.7, 0.5]).expand(1, 128, 128, 3)
    white[..., :3] = 0.8
    canvas, _, staging = call_node(PlaceOnPhoto, image=white, background=background, panel_size=128)
    red, green, blue = call_node(RestorePhoto, image=canvas, staging=staging, relight=1)[0][0, 64, 64]
    assert red < 0.81
    assert red > green + 0.05
    assert green > blue + 0.05


@settings(max_examples=25)
@given(st.tuples(st.integers(50, 200), st.integers(50, 200)), st.floats(0, 1), st.floats(0, 1), st.floats(0.1, 3))
def test_subject_and_background_are_bit_identical_at_any_position(size, x, y, reach):
    background, subject = torch.rand(1, *size, 4), make_disk_cutout()
    position = {"scale": 0, "x": x, "y": y, "reach": reach, "panel_size": 64}
    canvas, mask, staging = call_node(PlaceOnPhoto, image=subject, background=background, **position)
    image, subject_mask, *_ = call_node(RestorePhoto, image=canvas, staging=staging)
    assert mask.any()
    assert canvas.shape[1] % 64 == 0
    assert canvas.shape[2] % 64 == 0
    assert torch.equal(image[subject_mask == 1], subject[subject[..., 3] == 1])
    assert torch.equal(image[subject_mask == 0], background[subject_mask == 0])


def test_each_background_of_a_batch_gets_its_own_variations():
    backgrounds = torch.tensor([0.2, 0.7]).view(2, 1, 1, 1).expand(-1, 90, 120, 3)
    canvas, _, staging = call_node(PlaceOnPhoto, image=make_disk_cutout(), background=backgrounds, panel_size=64)
    images = call_node(RestorePhoto, image=canvas.repeat_interleave(2, 0), staging=staging)[0]
    assert images[:, 0, 0, 0].tolist() == pytest.approx([0.2, 0.2, 0.7, 0.7])


@pytest.mark.parametrize(
    ("inputs", "result", "message"),
    [
        ({"image": torch.rand(1, 40, 40, 3)}, None, "not cut out"),
        ({"image": make_disk_cutout(200), "scale": 0}, None, "does not fit a `background` of 96x64"),
        (
            {"image": make_disk_cutout().repeat(3, 1, 1, 1), "background": torch.rand(2, 64, 96, 3)},
            None,
            "one for each",
        ),
        ({"background": torch.full((1, 64, 96, 3), torch.nan)}, None, "`background` holds NaN"),
        ({}, torch.rand(1, 64, 200, 3), "whole painted crop"),
        ({}, torch.full((1, 64, 64, 3), torch.nan), "fp32-vae"),
    ],
)
def test_invalid_inputs_are_rejected(inputs, result, message):
    inputs = {"image": make_disk_cutout(), "background": torch.rand(1, 64, 96, 3), "panel_size": 64} | inputs
    with pytest.raises(ValueError, match=message):
        call_node(RestorePhoto, image=result, staging=call_node(PlaceOnPhoto, **inputs)[2])
