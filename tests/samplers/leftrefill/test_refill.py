"""LeftRefill Sampler and LeftRefill Conditioning on side-by-side canvases."""

from dataclasses import replace

import comfy.model_management
import comfy.samplers
import comfy.utils
import nodes as stock
import pytest
import torch
from safetensors.torch import load_file

from easel.embeddings.files import TOKEN_FORMAT
from easel.harness import checkpoints
from easel.harness.calls import call_node, decode_and_crop, run_fill
from easel.harness.metrics import compute_masked_psnr
from easel.harness.miniature import loading
from easel.harness.miniature.examples import make_held_out_cases
from easel.harness.miniature.networks import UNET_CONFIG, Miniature
from easel.harness.random_models import build_random_model, build_random_vae
from easel.nodes.fill.sampling import LeftRefillConditioning, LeftRefillSampler, MergeViews
from easel.samplers.leftrefill.refill import is_partial_schedule

AUTHORS_SETTINGS = {"cfg": 2.5, "sampler_name": "euler_ancestral", "scheduler": "ddim_uniform"}


def run_leftrefill_sampler(job, **widgets):
    return call_node(LeftRefillSampler, **{**job, "steps": 4, **widgets})["samples"]


def run_stock_sampler(job, conditioning_denoise=1.0, **widgets):
    model, positive, negative, latent, denoise = call_node(LeftRefillConditioning, **job, denoise=conditioning_denoise)
    inputs = {"model": model, "positive": positive, "negative": negative, "latent_image": latent, "denoise": denoise}
    return call_node(stock.KSampler, **{**inputs, **AUTHORS_SETTINGS, "steps": 4, **widgets})


@pytest.fixture(scope="module")
def text_to_image_model():
    """The miniature as a 4-channel text-to-image model, with its inpainting channels fixed to a full mask."""
    inpainting_model = loading.load_model().model
    model = loading.build_model(Miniature({**UNET_CONFIG, "in_channels": 4}))
    model.model.diffusion_model = inpainting_model.diffusion_model

    def add_inpainting_channels(network, inputs):
        x = inputs[0]
        return torch.cat([x, torch.ones_like(x[:, :1]), inpainting_model.blank_inpaint_image_like(x)], 1), *inputs[1:]

    inpainting_model.diffusion_model.register_forward_pre_hook(add_inpainting_channels)
    return model


def test_matching_reference_exceeds_mismatched_by_5_db(miniature):
    cases = make_held_out_cases(6)
    scores = []
    for references in (cases.reference, cases.reference.roll(1, 0)):
        jobs = (
            miniature.build_fill_job(*(batch[None] for batch in case))
            for case in zip(cases.target, cases.mask, references, strict=True)
        )
        scores.append(
            compute_masked_psnr(torch.cat([run_fill(job, steps=4) for job in jobs]), cases.target, cases.mask).mean()
        )
    assert scores[0] > scores[1] + 5


@pytest.mark.parametrize("is_text_to_image", [False, True])
@pytest.mark.parametrize("scale_factor", [1, 3])
def test_masked_pixels_do_not_affect_result(miniature, text_to_image_model, scene, is_text_to_image, scale_factor):
    target, mask, reference = (
        batch.repeat_interleave(scale_factor, 1).repeat_interleave(scale_factor, 2) for batch in scene
    )
    corrupted_target = torch.where(mask[..., None] > 0, torch.rand_like(target), target)
    model = text_to_image_model if is_text_to_image else miniature.model
    results = [
        run_fill(miniature.build_fill_job(image, mask, reference), model=model, steps=4)
        for image in (target, corrupted_target)
    ]
    assert torch.equal(*results)


@pytest.mark.parametrize("is_text_to_image", [False, True])
def test_partial_denoise_starts_from_unmasked_image(miniature, text_to_image_model, scene, is_text_to_image):
    target, mask, _ = scene
    job = miniature.build_fill_job(target, mask, torch.full_like(target, 0.5))
    job["model"] = text_to_image_model if is_text_to_image else miniature.model
    initial_latent = call_node(LeftRefillConditioning, **job, denoise=0.6)[3]["samples"]
    assert torch.equal(initial_latent, call_node(stock.VAEEncode, vae=job["vae"], pixels=job["canvas"])["samples"])
    # The reference is blank, so only the initial latent can reproduce the object.
    partial_psnr, full_psnr = (
        compute_masked_psnr(run_fill(job, steps=8, denoise=denoise), target, mask) for denoise in (0.3, 1.0)
    )
    assert partial_psnr > full_psnr + 3


def test_non_inpainting_model_preserves_unmasked_latents(job, text_to_image_model):
    job = {**job, "model": text_to_image_model}
    latent = call_node(LeftRefillConditioning, **job)[3]
    is_unmasked = (latent["noise_mask"] == 0).expand_as(latent["samples"])
    assert is_unmasked[..., :16].all()
    assert not is_unmasked.all()
    assert torch.allclose(run_leftrefill_sampler(job)[is_unmasked], latent["samples"][is_unmasked], atol=1e-3)
    assert (run_leftrefill_sampler(job) - latent["samples"])[~is_unmasked].abs().mean() > 0.1


@pytest.mark.parametrize("is_inpainting", [True, False])
@pytest.mark.parametrize("family", ["sd15", "sd2", "sdxl", "flux"])
def test_every_family_conditions_on_reference_and_text(family_job, scene, family, is_inpainting):
    job = family_job(family, is_inpainting)
    settings = {"steps": 2, "scheduler": "simple"}
    result = run_fill(job, **settings)
    assert result.shape == scene[0].shape
    assert result.isfinite().all()
    modified_canvas = job["canvas"].clone()
    modified_canvas[:, :, :64] = 1 - modified_canvas[:, :, :64]
    assert not torch.equal(run_fill(job, canvas=modified_canvas, **settings), result)
    assert not torch.equal(run_fill(job, positive=job["negative"], **settings), result)


def test_flux_fill_conditioning_matches_stock_node(family_job):
    job = family_job("flux")
    prompts = {"positive": job["positive"], "negative": job["negative"]}
    stock_extras = call_node(
        stock.InpaintModelConditioning, **prompts, pixels=job["canvas"], vae=job["vae"], mask=job["mask"]
    )[0][0][1]
    _, positive, _, latent, _ = call_node(LeftRefillConditioning, **job)
    assert torch.equal(positive[0][1]["concat_mask"], stock_extras["concat_mask"])
    assert torch.allclose(positive[0][1]["concat_latent_image"], stock_extras["concat_latent_image"], atol=1e-4)
    assert "noise_mask" not in latent


@pytest.mark.parametrize(("denoise", "expected_count"), [(1.0, 1), (0.6, 2)])
def test_vae_encode_count_is_independent_of_variations(job, monkeypatch, denoise, expected_count):
    batch_sizes, encode = [], job["vae"].encode
    monkeypatch.setattr(job["vae"], "encode", lambda pixels: batch_sizes.append(len(pixels)) or encode(pixels))
    run_leftrefill_sampler(job, denoise=denoise, variations=2)
    assert batch_sizes == [1] * expected_count


@pytest.mark.parametrize("sampler_name", sorted(set(comfy.samplers.KSampler.SAMPLERS) - {"dpm_adaptive"}))
def test_every_sampler_gives_finite_latent(job, sampler_name):
    assert run_leftrefill_sampler(job, sampler_name=sampler_name, scheduler="normal").isfinite().all()


@pytest.mark.parametrize("scheduler", comfy.samplers.KSampler.SCHEDULERS)
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_every_scheduler_gives_finite_latent(job, scheduler, steps):
    if (scheduler, steps) == ("kl_optimal", 1):
        steps = 3  # ComfyUI's formula divides by steps - 1
    assert run_leftrefill_sampler(job, scheduler=scheduler, steps=steps).isfinite().all()


def test_ancestral_noise_is_independent_of_initial_noise(job):
    model, states = job["model"].clone(), []
    model.set_model_sampler_post_cfg_function(
        lambda step: states.append((step["input"], step["sigma"])) or step["denoised"]
    )
    run_leftrefill_sampler(job, model=model, steps=10)
    second_input, sigma = states[1]
    assert 0.9 < second_input.std() / sigma < 1.1  # reusing the initial noise gives 1.4


def test_variations_are_target_major_with_consecutive_seeds(miniature):
    cases = make_held_out_cases(2)
    job = miniature.build_fill_job(cases.target, cases.mask, cases.reference[:1])
    variations = run_leftrefill_sampler(job, seed=7, variations=3)
    assert len(variations) == 6
    assert torch.equal(variations[2::3], run_leftrefill_sampler(job, seed=9))
    assert not torch.equal(variations[0], variations[1])


@pytest.mark.parametrize("denoise", [1.0, 0.6])
@pytest.mark.parametrize("view_count", [1, 2])
def test_stock_sampler_matches_leftrefill_sampler(miniature, scene, denoise, view_count):
    job = miniature.build_fill_job(*scene[:2], torch.cat([scene[2], scene[2].flip(2)][:view_count]))
    latent = call_node(MergeViews, latent=run_stock_sampler(job, denoise), layout=job["layout"])
    assert torch.equal(decode_and_crop(job, latent), run_fill(job, steps=4, denoise=denoise))


def test_stock_sampler_with_mismatched_denoise_raises(job):
    with pytest.raises(ValueError, match="same `denoise`"):
        run_stock_sampler(job, denoise=0.6, steps=20)


@pytest.mark.parametrize("family", ["sd15", "flux"])
def test_partial_schedule_is_distinguished_from_full_schedule(family):
    model = build_random_model(family)

    def is_partial(scheduler, steps, denoise):
        return is_partial_schedule(
            model, comfy.samplers.KSampler(model, steps, "cpu", "euler", scheduler, denoise).sigmas
        )

    assert not any(is_partial(name, steps, 1.0) for name in comfy.samplers.SCHEDULER_NAMES for steps in range(2, 51))
    assert all(is_partial(name, 20, denoise) for name in ("normal", "simple") for denoise in (0.3, 0.6, 0.85))


@pytest.mark.parametrize(
    ("family", "clip_family", "expected_names"), [("sd2", "sd15", "SD1.5.*SD2"), ("flux", "sdxl", "SDXL.*Flux")]
)
def test_clip_family_mismatch_raises(family_job, family, clip_family, expected_names):
    with pytest.raises(ValueError, match=f"CLIP is for {expected_names}"):
        run_leftrefill_sampler(family_job(family), positive=family_job(clip_family)["positive"])


def test_vae_channel_mismatch_raises(job):
    with pytest.raises(ValueError, match="VAE makes latents of 16 channels, but the model takes 4"):
        run_leftrefill_sampler(job, vae=build_random_vae("flux"))


@pytest.mark.parametrize("socket", ["canvas", "mask"])
def test_unstitched_input_raises(job, scene, socket):
    with pytest.raises(ValueError, match=f"`{socket}` has 1 of 128x128 but `layout` describes 1 of 256x128"):
        run_leftrefill_sampler(job, **{socket: scene[socket == "mask"]})


def test_bfloat16_matches_float32(job):
    bfloat16_result = run_fill(job, model=loading.load_model(dtype=torch.bfloat16), steps=4)
    assert (bfloat16_result - run_fill(job, steps=4)).abs().mean() < 0.005


def run_text_to_image(checkpoint):
    prompt = call_node(stock.CLIPTextEncode, clip=checkpoint.clip, text="a red ball on white")
    latent = call_node(stock.EmptyLatentImage, width=128, height=128)
    return call_node(
        stock.KSampler, model=checkpoint.model, positive=prompt, negative=prompt, latent_image=latent, steps=3
    )["samples"]


@pytest.mark.parametrize("outcome", ["finished", "interrupted", "failed"])
def test_run_leaves_no_state_on_shared_model(miniature, scene, outcome):
    job = miniature.build_fill_job(*scene[:2], torch.cat([scene[2]] * 2))
    settings = {"steps": 20, "speed": "fast"}
    expected = run_leftrefill_sampler(job, **settings)

    def abort_sampling(hidden, options):
        if options["sigmas"][0] < 3 and outcome == "failed":
            raise MemoryError
        if options["sigmas"][0] < 3 and outcome == "interrupted":
            comfy.model_management.interrupt_current_processing()
        return hidden

    model = job["model"].clone()
    model.set_model_input_block_patch(abort_sampling)
    if outcome == "finished":
        run_leftrefill_sampler(job, model=model, **settings)
    else:
        with pytest.raises(MemoryError if outcome == "failed" else comfy.model_management.InterruptProcessingException):
            run_leftrefill_sampler(job, model=model, **settings)
    assert torch.equal(run_text_to_image(miniature), run_text_to_image(checkpoints.load_miniature()))
    assert torch.equal(run_leftrefill_sampler(job, **settings), expected)


@pytest.mark.parametrize("socket", ["positive", "negative"])
def test_prompt_bypassing_conditioning_node_gives_same_result(multi_view, scene, socket):
    job = multi_view.build_fill_job(*scene[:2], torch.cat([scene[2]] * 2))
    assert torch.equal(run_stock_sampler(job, **{socket: job[socket]})["samples"], run_stock_sampler(job)["samples"])


@pytest.mark.parametrize(("is_text_to_image", "width"), [(False, 128), (True, 256)])
def test_empty_latent_raises(job, text_to_image_model, is_text_to_image, width):
    job = job | {"model": text_to_image_model} if is_text_to_image else job
    empty_latent = call_node(stock.EmptyLatentImage, width=width, height=128)
    with pytest.raises(ValueError, match="latent is empty or of another shape.*Connect LeftRefill Conditioning's"):
        run_stock_sampler(job, latent_image=empty_latent)


def test_novel_view_tokens_raise_in_fill_prompt(miniature):
    with pytest.raises(ValueError, match="trained to turn objects.*Use it in Novel Views"):
        replace(miniature, tokens="miniature-turntable.safetensors").encode_fill_prompts()


def test_tokens_require_their_lora(miniature, scene, embeddings):
    weight_delta, tokens = 0.01 * torch.randn(4, 64, 3, 3), load_file(embeddings / miniature.tokens)
    TOKEN_FORMAT.write(
        embeddings / "own.safetensors", tokens | {"lora_mark": weight_delta.flatten()[:64]}, lora_name="own-lora"
    )
    job, lora_model = replace(miniature, tokens="own.safetensors").build_fill_job(*scene), miniature.model.clone()
    with pytest.raises(ValueError, match="trained with the LoRA own-lora.*Put Load LoRA"):
        run_leftrefill_sampler(job)
    lora_model.add_patches({"diffusion_model.out.2.weight": (weight_delta,)})
    assert run_leftrefill_sampler(job, model=lora_model).isfinite().all()


@pytest.mark.parametrize("top", range(500, 532, 5))
def test_thin_mask_covers_every_latent_pixel_it_touches(miniature, top):
    image, mask = torch.rand(1, 1024, 1024, 3), torch.zeros(1, 1024, 1024)
    mask[:, top : top + 2] = 1
    job = miniature.build_fill_job(image, mask, image[:, :64, :64], grow=2)
    latent_mask = call_node(LeftRefillConditioning, **job)[1][0][1]["concat_mask"][:, 0]
    assert torch.equal(latent_mask, torch.nn.functional.max_pool2d(job["mask"], 8))
    assert latent_mask.any()
