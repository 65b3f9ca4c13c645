"""Fills, scenes and inversions on each editing family, with LoRAs, int8 weights, batches and fixed schedules."""

import weakref
from dataclasses import replace

import nodes as stock
import pytest
import torch
from comfy.quant_ops import QuantizedTensor

from easel.families.family import detect_family
from easel.harness.calls import call_node, concatenate_jobs, execute_node, run_fill
from easel.harness.editing import build_edit_job, reconstruct_latent, run_inversion, sample_edited_latent
from easel.harness.editing_models import EDITING_MODELS, build_editing_checkpoint
from easel.harness.instruction_models import NoiseTextEncoder
from easel.harness.model_patches import (
    apply_random_lora,
    build_fun_controlnet,
    build_rgba_vae,
    get_block_layers,
    quantize_to_int8,
)
from easel.harness.official_graphs import call_stock_node, encode_official_prompts
from easel.harness.outpainting import build_outpainting_job, run_ipm_training, sample_with_ipm, write_training_dataset
from easel.harness.token_training import redirect_comfyui_directories
from easel.imaging.core.geometry import Size
from easel.nodes.edit.inversion import FreeInvInvert, FreeInvSamplers
from easel.nodes.fill.prompt import LeftRefillPrompt
from easel.nodes.fill.sampling import LeftRefillConditioning, LeftRefillSampler
from easel.nodes.ipm import IPMInitLatent
from easel.nodes.train.ipm import TrainIPM
from easel.samplers.freeinv.conditioning_transforms import transform_extras
from easel.samplers.freeinv.transforms import Transform

EACH_MODEL = pytest.mark.parametrize("name", EDITING_MODELS)
QWEN21, H3, IDEOGRAM = (pytest.mark.parametrize("name", [name]) for name in ("qwen21", "h3", "ideogram"))
FAMILY_NAMES = {"qwen21": "Qwen Image 2.1", "h3": "MiniMax H3 Image", "ideogram": "Ideogram 4.6", "moss": "MOSS-Image"}
FAMILY_NAMES |= {"flux3": "Flux 3", "flux3 distilled": "Flux 3", "fibo2": "Fibo 2"}


def sample_fill(job, **settings):
    return call_node(LeftRefillSampler, **{"steps": 1} | job | settings)["samples"]


def compute_relative_error(result, expected):
    return float((result - expected).norm() / expected.norm())


@EACH_MODEL
def test_family_is_detected(name, checkpoint):
    assert detect_family(checkpoint.model.model.diffusion_model).name == FAMILY_NAMES[name]


@EACH_MODEL
def test_prompt_of_another_text_encoder_is_rejected(name, build_job):
    positive, _ = call_node(LeftRefillPrompt, clip=NoiseTextEncoder(1000), tokens="none", text="")
    with pytest.raises(ValueError, match=f"1000-wide text embeddings, but the model is {FAMILY_NAMES[name]}"):
        sample_fill(build_job(), positive=positive)


@EACH_MODEL
def test_targets_of_a_batch_are_filled_inside_their_masks(build_job, image, mask):
    targets = torch.cat([image, 1 - image])
    batch = concatenate_jobs(build_job(target, reference=0.5 * target) for target in targets.split(1))
    is_changed = (run_fill(batch, steps=1) != targets).any(-1)
    assert is_changed[:, mask[0] > 0].float().mean() > 0.9
    assert not is_changed[:, mask[0] == 0].any()


@H3
def test_h3_samples_targets_in_turn_and_target_major(build_job, image):
    jobs = [build_job(target, reference=None) for target in (image, 1 - image)]
    expected = torch.cat([sample_fill(job, variations=2) for job in jobs])
    assert sample_fill(concatenate_jobs(jobs), variations=2).equal(expected)


@H3
def test_h3_rejects_a_batch_that_cannot_be_split(checkpoint, build_job, image, mask):
    images, error = torch.cat([image, image]), "MiniMax H3 Image. takes one image at a time"
    with pytest.raises(ValueError, match=f"{error}.*LeftRefill Sampler"):
        call_node(LeftRefillConditioning, **concatenate_jobs([build_job()] * 2))
    with pytest.raises(ValueError, match=error):
        call_node(IPMInitLatent, **build_outpainting_job(checkpoint, images, mask, "a"))
    with pytest.raises(ValueError, match=error):
        run_inversion(build_edit_job(checkpoint, images, "a", "b"))


@H3
def test_h3_rejects_sigmas_off_its_grid(checkpoint, build_job, image, mask):
    with pytest.raises(ValueError, match="grid of 6 steps"):
        sample_fill(build_job(), steps=20)
    with pytest.raises(ValueError, match="grid of 6 steps"):
        call_node(IPMInitLatent, **build_outpainting_job(checkpoint, image, mask, "a"), steps=20)


@pytest.mark.parametrize(
    ("name", "scheduler", "expected"),
    [("h3", "auto", [0.7, 0.5, 0.25]), ("qwen21", "turbo", [0.895, 0.845, 0.705, 0.415])],
)
def test_denoise_keeps_the_end_of_a_fixed_schedule(build_job, record_passes, scheduler, expected):
    job = build_job()
    model, passes = record_passes(job["model"])
    sample_fill(job, model=model, steps=0, scheduler=scheduler, denoise=0.5)
    assert [forward_pass["sigma"] for forward_pass in passes] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "error"), [("qwen21", "8 fixed steps, and `steps` is 1"), ("flux3", "the model is Flux 3")]
)
def test_turbo_scheduler_rejects_other_steps_and_models(build_job, error):
    with pytest.raises(ValueError, match=error):
        sample_fill(build_job(), scheduler="turbo")


@IDEOGRAM
def test_ideogram_rejects_a_stock_scheduler(build_job):
    with pytest.raises(ValueError, match="which Ideogram4Scheduler computes"):
        sample_fill(build_job(), scheduler="normal")
    model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **build_job())
    with pytest.raises(ValueError, match="which Ideogram4Scheduler computes"):
        call_node(stock.KSampler, model=model, positive=positive, negative=negative, latent_image=latent)


@EACH_MODEL
def test_lora_has_the_same_effect_on_float_and_int8_weights(build_job):
    job = build_job()
    int8_model = quantize_to_int8(job["model"])
    assert all(isinstance(layer.weight, QuantizedTensor) for layer in get_block_layers(int8_model).values())
    effect, int8_effect = (
        sample_fill(job, model=apply_random_lora(model), cfg=1.0) - sample_fill(job, model=model, cfg=1.0)
        for model in (job["model"], int8_model)
    )
    assert effect.abs().max() > 0.05
    assert compute_relative_error(int8_effect, effect) < 0.2


@QWEN21
@pytest.mark.parametrize("is_int8", [False, True])
def test_fun_controlnet_guides_the_fill(checkpoint, build_job, image, is_int8):
    job, controlnet = build_job(), build_fun_controlnet(checkpoint.model)
    model = quantize_to_int8(checkpoint.model) if is_int8 else checkpoint.model

    def sample_with_hint(hint, **widgets):
        inputs = {"model": model, "model_patch": controlnet, "vae": checkpoint.vae, "image": hint}
        return sample_fill(
            job, model=call_stock_node("model_patch", "ZImageFunControlnet", **inputs, **widgets), steps=2
        )

    result = sample_with_hint(image)
    assert (result - sample_fill(job, model=model, steps=2)).abs().max() > 0.05
    assert (result - sample_with_hint(1 - image)).abs().max() > 0.005


@QWEN21
def test_rgba_vae_gives_rgb_results(checkpoint, image, mask):
    checkpoint = replace(checkpoint, vae=build_rgba_vae())
    assert checkpoint.vae.decode(checkpoint.vae.encode(image)).shape[-1] == 4
    assert run_fill(checkpoint.build_fill_job(image, mask, 0.5 * image), steps=1).shape == image.shape
    assert (
        call_node(IPMInitLatent, **build_outpainting_job(checkpoint, image, mask, "a"), steps=2)[5].shape == image.shape
    )


@EACH_MODEL
def test_outpainting_changes_only_the_mask(checkpoint, image, mask):
    job = build_outpainting_job(checkpoint, image, mask, "a ball")
    change = (sample_with_ipm(job, steps=3, hybrid=0.5) - checkpoint.vae.encode(image)).abs()
    assert change[..., 0, :].max() < 1e-4
    assert change.max() > 0.1


@QWEN21
def test_outpainting_rejects_a_canvas_that_the_prompts_node_has_rounded(name, checkpoint, image, mask):
    job = build_outpainting_job(checkpoint, image[:, :, :112], mask[:, :, :112], "a ball")
    job["positive"], *_ = encode_official_prompts(name, checkpoint, [job["image"]])
    with pytest.raises(ValueError, match="multiples of 32"):
        call_node(IPMInitLatent, **job)


@QWEN21
def test_outpainting_rejects_a_canvas_that_the_prompts_node_has_resized(name, checkpoint, image, mask):
    job = build_outpainting_job(checkpoint, image, mask, "a ball")
    job["positive"], *_ = encode_official_prompts(name, checkpoint, [image[:, ::2, ::2]])
    with pytest.raises(ValueError, match="set `resolution` to 0"):
        call_node(IPMInitLatent, **job)


@QWEN21
def test_outpainting_rejects_latents_that_the_text_encoder_has_not_seen(checkpoint, image, mask):
    job = build_outpainting_job(checkpoint, image, mask, "a ball")
    job["positive"] = [(job["positive"][0][0], {"reference_latents": [checkpoint.vae.encode(image)]})]
    with pytest.raises(ValueError, match="has not seen"):
        call_node(IPMInitLatent, **job)


@pytest.mark.parametrize("name", ["moss"])
def test_inversion_holds_one_copy_of_the_reference_keys(checkpoint, image, monkeypatch):
    network, references, live_counts = checkpoint.model.model.diffusion_model, [], []
    preprocess_refs, latent = network.preprocess_refs, checkpoint.vae.encode(image)

    def record_live_count(*args):
        references.append(weakref.ref(keys_and_values := preprocess_refs(*args)))
        live_counts.append(sum(reference() is not None for reference in references))
        return keys_and_values

    monkeypatch.setattr(network, "preprocess_refs", record_live_count)
    source = [(torch.randn(1, 8, 32), {"reference_latents": [latent]})]
    call_node(
        FreeInvInvert, model=checkpoint.model, latent={"samples": latent}, source=source, steps=4, transform="rotate"
    )
    assert max(live_counts) == 1


@EACH_MODEL
def test_inversion_reconstructs_from_the_inverted_latent_alone(checkpoint, image):
    job = build_edit_job(checkpoint, image, "a", "b")
    latent, settings = job["latent"]["samples"], {"steps": 8}
    errors = [
        compute_relative_error(
            reconstruct_latent(checkpoint.model, latent, job["source"], solver=solver, **settings), latent
        )
        for solver in ("lookahead", "ddim")
    ]
    assert errors[0] < 0.75 * errors[1]


@EACH_MODEL
def test_edit_with_references_under_rotation_changes_only_its_mask(name, checkpoint, image, mask):
    job = build_edit_job(checkpoint, image, "a", "b")
    job["source"], job["negative"], _ = encode_official_prompts(name, checkpoint, [image])
    job["positive"] = encode_official_prompts(name, replace(checkpoint, text="b"), [image])[0]
    result = sample_edited_latent(job, steps=2, transform="rotate", editor="none", mask=mask, cfg=1.0)
    change = (result - job["latent"]["samples"]).abs()
    assert change[..., 0, :].max() < 1e-4
    assert change.max() > 1e-3


@QWEN21
def test_edit_that_revisits_prompts_out_of_order_runs_on_qwen21(checkpoint, image):
    """With ComfyUI's prefix cache on, its lookup raises a RuntimeError here."""
    job = build_edit_job(checkpoint, image, "a red cat", "a blue cat")
    assert sample_edited_latent(job, editor="none", transform="rotate", steps=8).isfinite().all()


def test_h3_references_rotate_with_the_latent():
    latent, transform = torch.rand(1, 24, 1, 4, 8), Transform(Size(4, 8), quarter_turns=1)
    extras = {"minimax_refs": [{"kind": "image", "latent": latent, "latent_h": 4, "latent_w": 8}]}
    (reference,) = transform_extras(extras, range(1), transform, transform.apply(latent), {})["minimax_refs"]
    assert reference["latent"].equal(latent.rot90(1, (-2, -1)))
    assert (reference["latent_h"], reference["latent_w"]) == (8, 4)


@H3
def test_h3_inverts_on_its_grid(checkpoint, image):
    job = build_edit_job(checkpoint, image, "a", "b")
    inversion, report = execute_node(FreeInvInvert, **{key: job[key] for key in ("model", "latent", "source")}).args
    assert inversion.sigmas == pytest.approx([0, 0.25, 0.5, 0.7, 0.85, 0.95, 1], abs=2e-3)
    assert "only 6 timesteps" in report


@H3
def test_inversion_sampler_rejects_sigmas_off_h3s_grid(checkpoint, image):
    job = build_edit_job(checkpoint, image, "a", "b")
    sampler, _, sigmas = call_node(FreeInvSamplers, sigmas=torch.tensor([1, 0.6, 0]))
    inputs = {"noise": call_stock_node("custom_sampler", "DisableNoise"), "sampler": sampler, "sigmas": sigmas}
    guider = call_stock_node("custom_sampler", "BasicGuider", model=job["model"], conditioning=job["source"])
    with pytest.raises(ValueError, match="grid of 6 steps"):
        call_stock_node("custom_sampler", "SamplerCustomAdvanced", **inputs, guider=guider, latent_image=job["latent"])


@pytest.mark.parametrize(
    ("name", "error"), [("h3", "step-distilled"), ("flux3 distilled", "step-distilled"), ("ideogram", "noise schedule")]
)
def test_policy_training_is_rejected_without_a_continuous_schedule(name, checkpoint, error):
    with pytest.raises(ValueError, match=f"{FAMILY_NAMES[name]}.*{error}"):
        call_node(TrainIPM, model=checkpoint.model, clip=checkpoint.clip, vae=checkpoint.vae, pictures=None)


@QWEN21
@pytest.mark.usefixtures("checkpoint")
def test_policy_trains_with_the_rgba_vae(name, clips, image, mask, tmp_path):
    """Training fingerprints the encoders' weights, so they cannot be stubs."""
    checkpoint = replace(build_editing_checkpoint(name, context_in_dim=768), clip=clips["sd15"], vae=build_rgba_vae())
    with redirect_comfyui_directories(tmp_path):
        policy, *_ = run_ipm_training(checkpoint, write_training_dataset(tmp_path / "images", 1), steps=1)
    job = build_outpainting_job(checkpoint, image, mask, "a ball")
    assert sample_with_ipm(job, policy=policy, steps=3).isfinite().all()
