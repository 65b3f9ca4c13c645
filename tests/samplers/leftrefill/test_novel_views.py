"""Novel view synthesis on the miniature, with the tokens and LoRA from Train LeftRefill."""

from dataclasses import replace
from functools import partial

import comfy.sample
import comfy.samplers
import comfy.sd
import pytest
import torch
from safetensors.torch import load_file

from easel.attention.intercept import intercept_attention
from easel.harness.calls import call_node
from easel.harness.metrics import compute_psnr
from easel.harness.miniature.loading import WEIGHTS_DIRECTORY
from easel.harness.miniature.scenes import FIRST_HELD_OUT_SEED
from easel.harness.miniature.turntables import render_turntable_views
from easel.harness.token_training import generate_novel_views
from easel.nodes.patches import BlockCausalAttention
from easel.samplers.leftrefill.poses import Pose, generate_orbit
from easel.samplers.leftrefill.view_cache import ViewKVCache

_, POSES, IMAGES = render_turntable_views(FIRST_HELD_OUT_SEED, 3)
FAST_SETTINGS = {"steps": 2}


def test_psnr_improves_with_correct_pose_and_more_references(turntable_checkpoint):
    scores = []
    for index in range(6):
        _, (pose, *known_poses), images = render_turntable_views(FIRST_HELD_OUT_SEED + index, 5)
        opposite = pose._replace(azimuth=pose.azimuth + 180)
        results = [
            generate_novel_views(
                turntable_checkpoint,
                images[1 : 1 + reference_count],
                known_poses[:reference_count],
                [requested_pose],
                steps=6,
            )
            for reference_count, requested_pose in ((1, pose), (1, opposite), (4, pose))
        ]
        scores.append(compute_psnr(torch.cat([*results, images[1:2]]), images[:1]))
    correct_psnr, opposite_psnr, four_reference_psnr, copy_psnr = torch.stack(scores).mean(0)
    assert correct_psnr > opposite_psnr + 3
    assert correct_psnr > copy_psnr
    assert four_reference_psnr > correct_psnr


def test_kv_cache_matches_block_causal_attention(turntable_checkpoint):
    prompts, noise = torch.randn(2, 3, 77, 64), torch.randn(3, 4, 8, 16)

    def sample_step(model, batch_slice):
        conditionings = ([[prompt[batch_slice], {}]] for prompt in prompts)
        euler, sigmas = comfy.samplers.sampler_object("euler"), torch.tensor([2.0, 0])
        return comfy.sample.sample_custom(
            model, noise[batch_slice], 2.5, euler, sigmas, *conditionings, 0 * noise[batch_slice]
        )

    def patch_attention(handler):
        intercept_attention(model := turntable_checkpoint.model.clone(), "the test", handler)
        return model

    prefilled_cache, expected = (
        ViewKVCache(),
        sample_step(call_node(BlockCausalAttention, model=turntable_checkpoint.model, views=3), slice(3))[2:],
    )
    sample_step(patch_attention(partial(prefilled_cache.record_views, view_count=2)), slice(2))
    assert torch.allclose(
        sample_step(patch_attention(prefilled_cache.attend_with_cache), slice(2, 3)), expected, atol=1e-3
    )
    extended_cache = ViewKVCache()
    for view_index in range(3):
        extended_cache = ViewKVCache(extended_cache.extended_entries)
        last_latent = sample_step(patch_attention(extended_cache.attend_with_cache), slice(view_index, view_index + 1))
    assert torch.allclose(last_latent, expected, atol=1e-3)
    assert not torch.allclose(sample_step(turntable_checkpoint.model, slice(2, 3)), expected, atol=1e-2)


def test_autoregressive_mode_reuses_generated_views(turntable_checkpoint):
    model, batch_sizes, poses = turntable_checkpoint.model.clone(), [], generate_orbit(4, 120, 0, 0)
    model.set_model_sampler_post_cfg_function(lambda step: batch_sizes.append(len(step["input"])) or step["denoised"])
    autoregressive_views = generate_novel_views(
        replace(turntable_checkpoint, model=model), IMAGES[:1], [Pose(0)], poses, **FAST_SETTINGS, mode="autoregressive"
    )
    assert batch_sizes == [1, 1, 1, 1, 1, 1, 2, 1, 1], (
        "expected two steps per view, and one prefill once the chain exceeds 3 views"
    )
    independent_views = generate_novel_views(turntable_checkpoint, IMAGES[:1], [Pose(0)], poses, **FAST_SETTINGS)
    assert torch.equal(independent_views[0], autoregressive_views[0])
    assert not torch.equal(independent_views[2], autoregressive_views[2])
    assert torch.equal(
        independent_views[3:],
        generate_novel_views(turntable_checkpoint, IMAGES[:1], [Pose(0)], poses[3:], **FAST_SETTINGS, seed=3),
    )


def test_adaptive_mask_keeps_background_pure_white(turntable_checkpoint):
    views = [
        generate_novel_views(
            turntable_checkpoint, IMAGES[:1], POSES[:1], POSES[1:2], steps=8, adaptive_mask=is_adaptive
        )
        for is_adaptive in (True, False)
    ]
    masked_minimum, unmasked_minimum = (view[:, [0, 1, -2, -1]].min() for view in views)
    assert masked_minimum == 1
    assert unmasked_minimum < 1
    assert compute_psnr(views[0], IMAGES[1:2]) > compute_psnr(IMAGES[:1], IMAGES[1:2])


def test_cutout_is_letterboxed_on_white(turntable_checkpoint):
    is_transparent = (IMAGES[:1] == 1).all(-1)
    on_black = IMAGES[:1].masked_fill(is_transparent[..., None], 0)
    expected = generate_novel_views(turntable_checkpoint, IMAGES[:1], POSES[:1], POSES[1:2], **FAST_SETTINGS)
    for image, masks in (
        (on_black, {"cutout_mask": is_transparent.float()}),
        (on_black, {"subject_mask": 1 - is_transparent.float()}),
        (torch.cat([on_black, 1 - is_transparent[..., None].float()], -1), {"cutout_mask": torch.zeros(1, 64, 64)}),
        (IMAGES[:1, 4:-4], {}),
    ):
        assert torch.allclose(
            generate_novel_views(turntable_checkpoint, image, POSES[:1], POSES[1:2], **FAST_SETTINGS, **masks),
            expected,
            atol=1e-3,
        )


@pytest.mark.parametrize("tokens", ["none", "miniature-refill.safetensors"])
def test_tokens_without_pose_network_raise(turntable_checkpoint, tokens):
    with pytest.raises(ValueError, match="no pose network.*Train LeftRefill"):
        generate_novel_views(replace(turntable_checkpoint, tokens=tokens), IMAGES[:1], POSES[:1], POSES[1:])


def test_missing_or_different_lora_raises(turntable_checkpoint, miniature):
    lora = load_file(WEIGHTS_DIRECTORY / "turntable-lora.safetensors")
    for tensors, strength in ((lora, 0), ({key: 2 * value for key, value in lora.items()}, 1)):
        model, _ = comfy.sd.load_lora_for_models(miniature.model, None, tensors, strength, 0)
        with pytest.raises(ValueError, match="trained with the LoRA .*safetensors, and the model does not have it"):
            generate_novel_views(replace(turntable_checkpoint, model=model), IMAGES[:1], POSES[:1], POSES[1:])


@pytest.mark.parametrize(
    ("pose", "expected_delta"), [(Pose(90, 60), "60 in elevation"), (Pose(90, 0, 3), "3 in distance")]
)
def test_pose_change_beyond_training_range_raises(turntable_checkpoint, pose, expected_delta):
    with pytest.raises(
        ValueError, match=f"Pose 2 of `poses` differs .* by {expected_delta}, and `tokens` was trained on"
    ):
        generate_novel_views(turntable_checkpoint, IMAGES[:1], [Pose(0)], [Pose(10), pose])


def test_invalid_reference_count_raises(turntable_checkpoint):
    with pytest.raises(ValueError, match="has 2 images and `reference_poses` has 1 lines"):
        generate_novel_views(turntable_checkpoint, IMAGES[:2], POSES[:1], POSES[2:])
    with pytest.raises(ValueError, match="Give 1 to 4 images"):
        generate_novel_views(turntable_checkpoint, IMAGES[[0] * 5], POSES[:1] * 5, POSES[2:])


def test_clip_family_mismatch_raises(turntable_checkpoint, clips):
    with pytest.raises(ValueError, match="the CLIP is from SD1.5"):
        generate_novel_views(replace(turntable_checkpoint, clip=clips["sd15"]), IMAGES[:1], POSES[:1], POSES[1:])
