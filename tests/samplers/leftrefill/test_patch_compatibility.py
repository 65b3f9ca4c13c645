"""LeftRefill combined with LoRAs, ControlNets and third-party model patches."""

import comfy.cldm.cldm
import comfy.controlnet
import folder_paths
import nodes as stock
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy.t2i_adapter.adapter import Adapter
from safetensors.torch import save_file

from easel.harness.calls import call_node, run_fill
from easel.harness.metrics import compute_masked_psnr
from easel.harness.miniature import loading
from easel.harness.miniature.examples import make_controlnet_case
from easel.harness.miniature.scenes import FIRST_HELD_OUT_SEED
from easel.harness.random_models import NARROW_UNET, SD1
from easel.nodes.fill.canvas import StitchHint
from easel.nodes.fill.sampling import LeftRefillConditioning
from easel.samplers.fast.forecast import MIN_EVALUATIONS


@pytest.fixture
def job(small_job):
    return small_job


@pytest.fixture(scope="module")
def controlnet():
    return loading.load_controlnet()


def apply_controlnet(job, controlnet, hint, strength=1.0, **hint_inputs):
    image = call_node(StitchHint, hint=hint, layout=job["layout"], **hint_inputs)
    prompts = {polarity: job[polarity] for polarity in ("positive", "negative")}
    applied = call_node(
        stock.ControlNetApplyAdvanced, **prompts, control_net=controlnet, image=image, strength=strength
    )
    return {**job, **dict(zip(prompts, applied, strict=True))}


def spy_on_residuals(model):
    """Return a clone of `model`, and a list that receives the ControlNet residuals of each of its calls."""
    model, recorded_residuals = model.clone(), []

    def record_residuals(executor, x, sigma, concat, context, control, *args, **kwargs):
        recorded_residuals.append(
            [residual.clone() for kind in control.values() for residual in kind if residual is not None]
        )
        return executor(x, sigma, concat, context, control, *args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "spy", record_residuals)
    return model, recorded_residuals


def get_first_step_residuals(job):
    model, recorded_residuals = spy_on_residuals(job["model"])
    run_fill(job, model=model, steps=1, scheduler="simple")
    assert len(recorded_residuals) == 1, "the positive and negative prompts should still share one call"
    return recorded_residuals[0]


def assert_only_left_halves_are_zero(residuals):
    assert residuals
    for residual in residuals:
        left_half, right_half = residual.chunk(2, -1)
        assert not left_half.any()
        assert right_half.any()


@pytest.mark.parametrize("speed", ["exact", "fast"])
def test_lora_matches_merged_weights(miniature, scene, tmp_path, monkeypatch, speed):
    job, merged, lora = miniature.build_fill_job(*scene), loading.load_model(), {}
    for name, weight in merged.model.diffusion_model.state_dict().items():
        if name.endswith(("attn1.to_v.weight", "attn2.to_k.weight")):
            up, down = 0.05 * torch.randn(len(weight), 4), 0.2 * torch.randn(4, weight.shape[1])
            key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            lora |= {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down}
            weight += (0.7 * up @ down).to(weight.device)
    save_file(lora, tmp_path / "style.safetensors")
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    model, _ = call_node(stock.LoraLoader, model=miniature.model, clip=miniature.clip, strength_model=0.7)

    before, with_lora, expected, after = (
        run_fill(job, model=candidate, steps=16, speed=speed)
        for candidate in (job["model"], model, merged, job["model"])
    )
    assert (with_lora - expected).abs().max() < 1e-3
    assert (with_lora - before).abs().max() > 0.05
    assert torch.equal(before, after)


@pytest.mark.parametrize(("speed", "steps"), [("exact", 5), ("fast", 16)])
def test_controlnet_hint_raises_psnr_of_hinted_objects(miniature, controlnet, speed, steps):
    psnr_gains = []
    for seed in range(2):
        target, mask, reference, hint = (image[None] for image in make_controlnet_case(FIRST_HELD_OUT_SEED + seed))
        job, object_mask = miniature.build_fill_job(target, mask, reference), hint.amax(-1).ceil()
        unhinted, hinted = (
            run_fill(inputs, steps=steps, speed=speed) for inputs in (job, apply_controlnet(job, controlnet, hint))
        )
        psnr_gains.append(
            compute_masked_psnr(hinted, target, object_mask) - compute_masked_psnr(unhinted, target, object_mask)
        )
    assert torch.cat(psnr_gains).mean() > 5


def test_left_residuals_are_zero_without_reference_hint(job, controlnet, scene):
    target_only_residuals = get_first_step_residuals(apply_controlnet(job, controlnet, scene[0]))
    full_residuals = get_first_step_residuals(apply_controlnet(job, controlnet, scene[0], reference_hint=scene[2]))
    assert_only_left_halves_are_zero(target_only_residuals)
    assert all(residual.chunk(2, -1)[0].any() for residual in full_residuals)


def test_left_residuals_are_zero_only_for_references_without_hint(miniature, controlnet, scene):
    job = miniature.build_fill_job(*scene[:2], torch.cat([scene[2]] * 2), panel_size=64)
    for residual in get_first_step_residuals(apply_controlnet(job, controlnet, scene[0], reference_hint=scene[2])):
        assert residual.chunk(2, -1)[0].flatten(1).any(1).tolist() == [True, False, True, False]


def test_t2i_adapter_applies_to_every_fast_multi_reference_pass(family_job, scene):
    network = Adapter(channels=[64, 128], nums_rb=1, cin=192, ksize=1, sk=True, use_conv=False, xl=False)
    adapter = comfy.controlnet.T2IAdapter(network, 3, 8, "nearest-exact")
    job = apply_controlnet(family_job("sd15", references=2), adapter, scene[0])
    model, recorded_residuals = spy_on_residuals(job["model"])
    batch_sizes = []
    model.set_model_input_block_patch(lambda hidden, _: batch_sizes.append(len(hidden)) or hidden)
    run_fill(job, model=model, steps=12, speed="fast")
    assert len(recorded_residuals) == MIN_EVALUATIONS
    assert {len(residual) for call_residuals in recorded_residuals for residual in call_residuals} == set(batch_sizes)


def test_chained_controlnets_are_masked_independently(job, controlnet, scene):
    def apply_target_hint(job):
        return apply_controlnet(job, controlnet, scene[0], strength=0.5)

    def apply_full_hint(job):
        return apply_controlnet(job, controlnet, scene[0].flip(1), strength=0.8, reference_hint=scene[2])

    expected = [
        a + b
        for a, b in zip(
            get_first_step_residuals(apply_target_hint(job)),
            get_first_step_residuals(apply_full_hint(job)),
            strict=True,
        )
    ]
    for chained in (apply_full_hint(apply_target_hint(job)), apply_target_hint(apply_full_hint(job))):
        assert all(
            torch.allclose(a, b, atol=1e-5) for a, b in zip(get_first_step_residuals(chained), expected, strict=True)
        )


def test_downstream_controlnet_is_restricted_to_target(job, controlnet, scene):
    model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **job)
    downstream_job = apply_controlnet({**job, "positive": positive, "negative": negative}, controlnet, scene[0])
    model, recorded_residuals = spy_on_residuals(model)
    call_node(
        stock.KSampler,
        model=model,
        positive=downstream_job["positive"],
        negative=downstream_job["negative"],
        latent_image=latent,
        steps=1,
    )
    assert_only_left_halves_are_zero(recorded_residuals[0])
    assert "control_merge" not in vars(downstream_job["positive"][0][1]["control"])


def test_each_target_receives_its_hint_in_every_view(miniature, controlnet):
    target, mask, reference, hint = map(
        torch.stack, zip(*(make_controlnet_case(FIRST_HELD_OUT_SEED + seed) for seed in range(2)), strict=True)
    )
    job = miniature.build_fill_job(target, mask, reference)
    stitched = call_node(StitchHint, hint=hint, layout=job["layout"])
    assert torch.equal(stitched[:, :, 128:], hint[[0, 0, 1, 1]])
    expected, object_masks = target[[0, 0, 1, 1]], hint.amax(-1).ceil()[[0, 0, 1, 1]]
    matched_psnr, swapped_psnr = (
        compute_masked_psnr(
            run_fill(apply_controlnet(job, controlnet, hints), steps=4, variations=2), expected, object_masks
        )
        for hints in (hint, hint.flip(0))
    )
    assert (matched_psnr - swapped_psnr).min() > 2


def test_flux_controlnet_residuals_are_zero_on_left_tokens(family_job, flux_controlnet, scene):
    for residual in get_first_step_residuals(apply_controlnet(family_job("flux"), flux_controlnet, scene[0])):
        left, right = residual.unflatten(1, (4, 8)).chunk(2, 2)
        assert not left.any()
        assert right.all()


def test_unstitched_hint_raises(job, controlnet, scene):
    prompts = {polarity: job[polarity] for polarity in ("positive", "negative")}
    positive, negative = call_node(stock.ControlNetApplyAdvanced, **prompts, control_net=controlnet, image=scene[0])
    with pytest.raises(ValueError, match="hint is 128x128 but the canvas is 128x64.*Stitch Hint"):
        run_fill(job, positive=positive, negative=negative)


def test_controlnet_family_mismatch_raises(family_job, scene):
    config = {**SD1, **NARROW_UNET, "in_channels": 4, "hint_channels": 3, "num_heads": 8}
    control = comfy.controlnet.ControlNet(comfy.cldm.cldm.ControlNet(**config), load_device=torch.device("cpu"))
    with pytest.raises(ValueError, match="ControlNet is for SD1.5, but the model is SD2"):
        run_fill(apply_controlnet(family_job("sd2"), control, scene[0]))


def add_counting_hooks(model, counts, name):
    """Return a clone of `model` whose hooks count their calls in `counts`, keyed by (`name`, hook)."""

    def count_call(hook):
        counts[name, hook] = counts.get((name, hook), 0) + 1

    model = model.clone()
    model.set_model_attn1_patch(lambda q, k, v, options: count_call("attn1") or (q, k, v))
    model.set_model_sampler_post_cfg_function(lambda step: count_call("cfg") or step["denoised"])
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL):
        model.add_wrapper_with_key(
            kind, name, lambda executor, *args, kind=kind, **kwargs: count_call(kind) or executor(*args, **kwargs)
        )
    return model


@pytest.mark.parametrize("view_count", [1, 2])
def test_third_party_patches_run_upstream_and_downstream(miniature, scene, view_count):
    job, counts = miniature.build_fill_job(*scene[:2], torch.cat([scene[2]] * view_count), panel_size=64), {}
    model, positive, negative, latent, _ = call_node(
        LeftRefillConditioning, **{**job, "model": add_counting_hooks(job["model"], counts, "before")}
    )
    call_node(
        stock.KSampler,
        model=add_counting_hooks(model, counts, "after"),
        positive=positive,
        negative=negative,
        latent_image=latent,
        steps=2,
    )
    expected = {
        "attn1": 12,
        "cfg": 2,
        WrappersMP.OUTER_SAMPLE: 1,
        WrappersMP.CALC_COND_BATCH: 2,
        WrappersMP.APPLY_MODEL: 2,
    }
    assert counts == {(name, hook): call_count for name in ("before", "after") for hook, call_count in expected.items()}
