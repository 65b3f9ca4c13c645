"""Spatial conditioning stays aligned with the latent under a transform and across chunks of frames."""

import nodes as stock
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy.sample import sample_custom
from comfy.samplers import sampler_object

from easel.harness.calls import call_node
from easel.harness.editing import run_inversion, sample_edited_latent
from easel.harness.miniature import loading
from easel.harness.random_models import build_random_model
from easel.imaging.core.geometry import Size
from easel.samplers.freeinv.solver import SolverOptions
from easel.samplers.freeinv.transforms import Branch, Transform
from easel.samplers.freeinv.velocity_model import MAX_CHUNK_FRAME_COUNT
from easel.tests.samplers.freeinv.conftest import record_batch_sizes

LATENT_SIZE = Size(8, 12)
parametrize_transforms = pytest.mark.parametrize(
    "transform",
    [
        Transform(LATENT_SIZE, quarter_turns=1),
        Transform(LATENT_SIZE, flip_axes=(-2,)),
        Transform(LATENT_SIZE, shuffle_seed=3),
    ],
    ids=["rotate", "flip", "shuffle"],
)


@pytest.fixture(scope="module")
def controlnet():
    return loading.load_controlnet()


def encode_prompt(clip, text="a red ball"):
    return call_node(stock.CLIPTextEncode, clip=clip, text=text)


def apply_controlnet(prompt, controlnet, hint):
    return call_node(
        stock.ControlNetApplyAdvanced, positive=prompt, negative=prompt, control_net=controlnet, image=hint
    )


def force_transform(monkeypatch, transform):
    monkeypatch.setattr(SolverOptions, "draw_step_branches", lambda *_: [Branch(transform)])


def assert_matches_pretransformed_inputs(model, channel_count, build_prompt, transform, monkeypatch):
    """Assert that inversion under `transform` equals plain inversion of inputs that were transformed beforehand.

    `build_prompt(preprocess)` returns a conditioning whose spatial inputs have passed through `preprocess`.
    """
    latent = torch.randn(1, channel_count, *LATENT_SIZE)
    job = {"model": model, "steps": 2, "strength": 0.5, "transform": "none"}
    expected = run_inversion(job, latent={"samples": transform.apply(latent)}, source=build_prompt(transform.apply))
    misaligned = run_inversion(job, latent={"samples": transform.apply(latent)}, source=build_prompt(torch.clone))
    force_transform(monkeypatch, transform)
    result = run_inversion(job, latent={"samples": latent}, source=build_prompt(torch.clone))
    assert torch.allclose(transform.apply(result.trajectory), expected.trajectory, atol=1e-4)
    assert not torch.allclose(misaligned.trajectory, expected.trajectory, atol=1e-2)


@parametrize_transforms
def test_chained_controlnet_hints_are_transformed(miniature, controlnet, transform, monkeypatch):
    hints = torch.rand(2, 1, 3, 64, 96).round()

    def build_prompt(preprocess):
        prompt = encode_prompt(miniature.clip)
        for hint in hints:
            prompt, _ = apply_controlnet(prompt, controlnet, preprocess(hint).movedim(1, -1))
        return prompt

    assert_matches_pretransformed_inputs(miniature.model, 4, build_prompt, transform, monkeypatch)


@parametrize_transforms
@pytest.mark.parametrize(("family", "channel_count"), [("sdxl", 4), ("flux", 16)])
def test_inpainting_channels_are_transformed(clips, family, channel_count, transform, monkeypatch):
    masked_latent, mask = torch.randn(1, channel_count, *LATENT_SIZE), torch.rand(1, 1, 64, 96).round()
    ((prompt, extras),) = encode_prompt(clips[family])

    def build_prompt(preprocess):
        return [[prompt, extras | {"concat_latent_image": preprocess(masked_latent), "concat_mask": preprocess(mask)}]]

    model = build_random_model(family)
    assert_matches_pretransformed_inputs(model, channel_count, build_prompt, transform, monkeypatch)


@parametrize_transforms
def test_prompt_mask_is_transformed(miniature, transform, monkeypatch):
    mask = torch.rand(1, *LATENT_SIZE).round()

    def build_prompt(preprocess):
        cone_prompt = encode_prompt(miniature.clip, "a cone")
        masked_prompt = call_node(stock.ConditioningSetMask, conditioning=cone_prompt, mask=preprocess(mask))
        return encode_prompt(miniature.clip) + masked_prompt

    assert_matches_pretransformed_inputs(miniature.model, 4, build_prompt, transform, monkeypatch)


@parametrize_transforms
def test_reference_latent_is_transformed(clips, transform, monkeypatch):
    reference = torch.randn(1, 16, *LATENT_SIZE)
    ((prompt, extras),) = encode_prompt(clips["flux"])

    def build_prompt(preprocess):
        return [[prompt[:, :8], extras | {"reference_latents": [preprocess(reference)]}]]

    model = build_random_model("flux", inpainting=False)
    assert_matches_pretransformed_inputs(model, 16, build_prompt, transform, monkeypatch)


@parametrize_transforms
def test_area_prompt_changes_exactly_its_area(miniature, transform, monkeypatch):
    force_transform(monkeypatch, transform)
    base_prompt, cone_prompt = encode_prompt(miniature.clip), encode_prompt(miniature.clip, "a cone")
    area_prompt = call_node(stock.ConditioningSetArea, conditioning=cone_prompt, width=64, height=32, y=32)
    job = {"model": miniature.model.clone(), "latent": {"samples": torch.randn(1, 4, *LATENT_SIZE)}, "steps": 2}
    with_area, without_area = (
        run_inversion(job, source=source).trajectory[1, 0] for source in (base_prompt + area_prompt, base_prompt)
    )
    expected_mask = torch.zeros(LATENT_SIZE, dtype=torch.bool)
    expected_mask[4:, :8] = True
    assert torch.equal((with_area - without_area).abs().amax(0) > 1e-5, expected_mask)


def test_per_frame_hints_and_prompts_are_sliced_with_chunks(miniature, controlnet):
    latent, hints = torch.randn(18, 4, 4, 4), torch.rand(18, 32, 32, 3)
    prompts = torch.cat([encode_prompt(miniature.clip, text)[0][0] for text in ("a cube", "red", "blue")] * 6)
    model, batch_sizes = record_batch_sizes(miniature.model)

    def invert_frames(frames):
        source, _ = apply_controlnet([[prompts[frames], {}]], controlnet, hints[frames])
        job = {"model": model, "latent": {"samples": latent[frames]}, "source": source}
        return run_inversion(job, steps=2, transform="rotate").trajectory

    assert torch.allclose(invert_frames(slice(18))[:, 17:], invert_frames(slice(17, 18)), atol=1e-4)
    assert max(batch_sizes) == MAX_CHUNK_FRAME_COUNT < len(latent)


def test_per_frame_reference_latents_are_sliced_with_chunks(clips):
    latent = torch.randn(MAX_CHUNK_FRAME_COUNT + 1, 16, 4, 4)
    ((prompt, extras),) = encode_prompt(clips["flux"])
    job = {"model": build_random_model("flux", inpainting=False), "steps": 2}

    def invert_frames(samples):
        source = [[prompt[:, :8], extras | {"reference_latents": [samples]}]]
        return run_inversion(job, latent={"samples": samples}, source=source).trajectory

    assert torch.allclose(invert_frames(latent)[:, -1:], invert_frames(latent[-1:]), atol=1e-4)


def test_controlnet_on_edit_prompts_is_not_applied_to_source_branch(miniature, controlnet):
    prompt, latent = encode_prompt(miniature.clip), {"samples": torch.randn(1, 4, *LATENT_SIZE)}
    model, has_control = miniature.model.clone(), []

    def record_control(executor, *args, **kwargs):
        has_control.append(args[4] is not None)
        return executor(*args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "record_control", record_control)
    positive, negative = apply_controlnet(prompt, controlnet, torch.rand(1, 64, 96, 3))
    job = {"model": model, "latent": latent, "source": prompt, "positive": positive, "negative": negative}
    assert not torch.allclose(sample_edited_latent(job, steps=2, editor="masactrl"), latent["samples"], atol=1e-2)
    assert has_control[-4:] == [False, True, False, True]  # each step is a source pass and then an edit pass


def test_area_prompt_matches_stock_euler_sampler(miniature):
    model = miniature.model
    source, negative, cone_prompt = (encode_prompt(miniature.clip, text) for text in ("a red ball", "", "a blue cone"))
    positive = source + call_node(stock.ConditioningSetArea, conditioning=cone_prompt, width=64, height=32)
    job = {"model": model, "latent": {"samples": torch.randn(1, 4, *LATENT_SIZE)}, "source": source, "steps": 2}
    result = sample_edited_latent(job, positive=positive, negative=negative, editor="none", preserve=0.0, cfg=3.0)
    inversion = run_inversion(job)
    inverted, sigmas = model.model.process_latent_out(inversion.trajectory[-1]), torch.tensor(inversion.sigmas[::-1])
    expected = sample_custom(model, 0 * inverted, 3.0, sampler_object("euler"), sigmas, positive, negative, inverted)
    assert torch.allclose(result, expected, atol=1e-3)
