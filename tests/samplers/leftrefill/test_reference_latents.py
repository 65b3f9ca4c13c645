"""Reference latents on Flux.2, Klein, Kontext and Qwen-Image-Edit, compared with ComfyUI's stock templates."""

from dataclasses import replace
from functools import cache

import comfy.supported_models
import nodes as stock
import pytest
import torch
from comfy.ldm.chroma.model import ChromaParams
from comfy.patcher_extension import WrappersMP
from comfy_extras import nodes_custom_sampler as custom
from comfy_extras.nodes_cfg import CFGNorm
from comfy_extras.nodes_edit_model import ReferenceLatent
from comfy_extras.nodes_flux import EmptyFlux2LatentImage, Flux2Scheduler, FluxGuidance
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow

from easel.attention.override import ATTENTION_OVERRIDE_KEY
from easel.harness.calls import Checkpoint, call_node, concatenate_jobs, run_fill
from easel.harness.instruction_models import build_random_checkpoint
from easel.harness.miniature.loading import build_model
from easel.harness.random_models import FLUX, NARROW_FLUX, build_random_model
from easel.imaging.pipelines.canvas.layout import Layout
from easel.nodes.fill.canvas import StitchHint
from easel.nodes.fill.sampling import LeftRefillAttention, LeftRefillConditioning, LeftRefillSampler, MergeViews

HEIGHT, WIDTH = 64, 128
# (model name, steps, cfg, guidance) of each template. Step counts of 20 or 40 are reduced to 3.
TEMPLATES = {
    "Klein distilled": ("klein", 4, 1.0, None),
    "Klein base": ("klein", 3, 5.0, None),
    "Flux.2 dev": ("flux2", 3, 1.0, 4.0),
    "Kontext": ("kontext", 3, 1.0, 2.5),
    "Qwen-Image-Edit": ("qwen", 3, 4.0, None),
}
MODEL_NAMES = ["klein", "kontext", "qwen"]


@cache
def get_checkpoint(name):
    return Checkpoint(*build_random_checkpoint(name), text="fill it", panel_size=96)


def build_job(name, reference_count=2, seed=0, is_fully_masked=False):
    """Build a job whose references are the target at other exposures, so that none is rejected as unrelated."""
    coarse = torch.rand(1, 3, 4, 8, generator=torch.Generator().manual_seed(seed))
    target = torch.nn.functional.interpolate(coarse, (HEIGHT, WIDTH), mode="bilinear").movedim(1, -1)
    mask = torch.full((1, HEIGHT, WIDTH), float(is_fully_masked))
    mask[:, 16:48, 32:80] = 1
    views = torch.cat([0.5 * target, 0.5 + 0.5 * target])[:reference_count] if reference_count else None
    job = get_checkpoint(name).build_fill_job(target, mask, views, zoom=False, grow=0, blend=0)
    assert job["layout"].is_view_used.all()
    assert job["layout"].panel_size == (HEIGHT, WIDTH)
    return job


def get_panels(job):
    """Return the target panel, followed by each reference panel."""
    return [job["canvas"][:1, :, -WIDTH:], *job["canvas"][:, :, :WIDTH].split(1)]


def add_reference_latents(job, images):
    prompts = [job["positive"], job["negative"]]
    for image in images:
        latent = call_node(stock.VAEEncode, vae=job["vae"], pixels=image)
        prompts = [call_node(ReferenceLatent, conditioning=prompt, latent=latent) for prompt in prompts]
    return dict(zip(("positive", "negative"), prompts, strict=True))


def run_custom_sampler(model, positive, negative, latent, cfg, sigmas):
    return call_node(
        custom.SamplerCustomAdvanced,
        noise=call_node(custom.RandomNoise, noise_seed=7),
        guider=call_node(custom.CFGGuider, model=model, positive=positive, negative=negative, cfg=cfg),
        sampler=call_node(custom.KSamplerSelect, sampler_name="euler"),
        sigmas=sigmas,
        latent_image=latent,
    )[0]["samples"]


def run_stock_template(template, job, images, use_noise_mask=True, scheduler=None):
    """Sample with the stock nodes of `template`.

    `use_noise_mask` adds Set Latent Noise Mask, and `scheduler` replaces the template's schedule.
    """
    name, steps, cfg, guidance = TEMPLATES[template]
    model, (positive, negative) = job["model"], add_reference_latents(job, images).values()
    if guidance is not None:
        positive = call_node(FluxGuidance, conditioning=positive, guidance=guidance)
    latent = call_node(stock.VAEEncode, vae=job["vae"], pixels=get_panels(job)[0])
    sigmas = call_node(custom.BasicScheduler, model=model, scheduler=scheduler or "simple", steps=steps)
    if use_noise_mask:
        latent = call_node(stock.SetLatentNoiseMask, samples=latent, mask=job["mask"][:1, :, WIDTH:])
    if name in ("klein", "flux2"):
        latent = latent if use_noise_mask else call_node(EmptyFlux2LatentImage, width=WIDTH, height=HEIGHT)
        sigmas = sigmas if scheduler else call_node(Flux2Scheduler, steps=steps, width=WIDTH, height=HEIGHT)
    return run_custom_sampler(model, positive, negative, latent, cfg, sigmas)


def build_template_job(template, **job_options):
    job = build_job(TEMPLATES[template][0], **job_options)
    if template == "Qwen-Image-Edit":
        job["model"] = call_node(CFGNorm, model=call_node(ModelSamplingAuraFlow, model=job["model"], shift=3.0))
    return job


def run_leftrefill_sampler(template, job, show):
    _, steps, cfg, _ = TEMPLATES[template]
    settings = {"seed": 7, "steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple"}
    return call_node(LeftRefillSampler, **job, **settings, show=show)["samples"]


def compute_max_error(result, expected):
    return float((result - expected).abs().max())


def record_forward_passes(job, **settings):
    """Return the network's inputs in each forward pass, without running the network."""
    passes, model = [], job["model"].clone()

    def record_inputs(_, x, sigma, concat, context, control, options, **extras):
        passes.append({"x": x, "sigma": float(sigma[0]), "control": control, **extras})
        return torch.zeros_like(x)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "test", record_inputs)
    call_node(LeftRefillSampler, **job | {"model": model}, **settings)
    return passes


@pytest.mark.parametrize("template", TEMPLATES)
def test_fill_matches_stock_template_with_noise_mask(template):
    job = build_template_job(template)
    result, (_, first, second) = run_leftrefill_sampler(template, job, "references"), get_panels(job)
    assert compute_max_error(result, run_stock_template(template, job, [first, second])) < 1e-5
    incorrect_results = {
        "missing": run_stock_template(template, job, [first]),
        "swapped": run_stock_template(template, job, [second, first]),
        "schedule": run_stock_template(template, job, [first, second], scheduler="ddim_uniform"),
    }
    assert not [
        name
        for name, incorrect_result in incorrect_results.items()
        if compute_max_error(result, incorrect_result) < 1e-4
    ]


@pytest.mark.parametrize("template", TEMPLATES)
def test_fully_masked_target_matches_unmodified_stock_template(template):
    job = build_template_job(template, reference_count=1, is_fully_masked=True)
    result = run_leftrefill_sampler(template, job, "target and references")
    assert compute_max_error(result, run_stock_template(template, job, get_panels(job), use_noise_mask=False)) < 1e-5


@pytest.mark.parametrize(
    ("name", "batch_size", "guidance"), [("klein", 1, 4), ("flux2", 1, 4), ("kontext", 1, 2.5), ("qwen", 2, None)]
)
def test_defaults_resolve_to_family_preset(name, batch_size, guidance):
    job = build_job(name) | ({"show": "references"} if name == "kontext" else {})
    passes = record_forward_passes(job)
    explicit_passes = record_forward_passes(
        job, steps=20, cfg=1.0 if batch_size == 1 else 4.0, sampler_name="euler", scheduler="simple"
    )
    assert len(passes) == 20
    assert passes[0]["sigma"] == 1
    assert len(passes[0]["x"]) == batch_size
    assert passes[-1]["x"].equal(explicit_passes[-1]["x"])
    assert len(passes[0]["ref_latents"]) == 2
    assert passes[0].get("guidance") == guidance


def test_explicit_settings_override_preset():
    job = build_job("flux2")
    job["positive"] = call_node(FluxGuidance, conditioning=job["positive"], guidance=7.0)
    passes, sigmas = record_forward_passes(job, steps=4), call_node(Flux2Scheduler, steps=4, width=WIDTH, height=HEIGHT)
    assert [forward_pass["sigma"] for forward_pass in passes] == sigmas[:-1].tolist()
    assert passes[0]["guidance"] == 7
    assert [forward_pass["sigma"] for forward_pass in record_forward_passes(job, steps=2, denoise=0.5)] == sigmas[
        2:-1
    ].tolist()
    explicit_passes = record_forward_passes(job, steps=50, cfg=2.5)
    assert len(explicit_passes) == 50
    assert len(explicit_passes[0]["x"]) == 2
    shifted_job = job | {"model": call_node(ModelSamplingAuraFlow, model=job["model"], shift=3.0)}
    assert record_forward_passes(shifted_job, steps=2)[1]["sigma"] == pytest.approx(0.75)


def test_flux_uses_reference_latents_only_if_prompt_has_them():
    job = build_job("kontext", reference_count=1)
    (canvas_pass,) = record_forward_passes(job, steps=1)
    assert "ref_latents" not in canvas_pass
    assert canvas_pass["x"].shape == (1, 16, HEIGHT // 8, 2 * WIDTH // 8)
    prompt_passes = record_forward_passes(job | add_reference_latents(job, get_panels(job)[:1]), steps=1)
    show_passes = record_forward_passes(job, steps=1, show="target and references")
    assert torch.cat(prompt_passes[0]["ref_latents"]).equal(torch.cat(show_passes[0]["ref_latents"]))
    flux_fill = job | add_reference_latents(job, get_panels(job)[:1]) | {"model": build_random_model("flux")}
    assert record_forward_passes(flux_fill, steps=2)[0]["x"].shape == (1, 16, HEIGHT // 8, 2 * WIDTH // 8)


def test_flux_fill_uses_its_preset():
    passes = record_forward_passes(build_job("kontext", reference_count=1) | {"model": build_random_model("flux")})
    assert len(passes) == 20
    assert passes[0]["sigma"] == 1
    assert len(passes[0]["x"]) == 1
    assert passes[0]["guidance"] == 30


def test_unrelated_reference_is_passed_only_with_target():
    job = build_job("klein")
    job["layout"] = Layout((replace(job["layout"].targets[0], is_view_used=(True, False)),))
    for show, is_passed in [("references", False), ("target and references", True)]:
        last_latent = record_forward_passes(job, steps=1, show=show)[0]["ref_latents"][-1]
        assert last_latent.equal(job["vae"].encode(get_panels(job)[-1])) == is_passed


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_batch_items_keep_their_references_and_unmasked_pixels(name):
    jobs = [build_job(name, seed=seed) for seed in (0, 1)]
    batch, settings = concatenate_jobs(jobs), {"steps": 1, "cfg": 1.0, "show": "references"}
    reference_latents = [
        torch.stack(record_forward_passes(job, **settings)[0]["ref_latents"]) for job in (batch, *jobs)
    ]
    assert reference_latents[0].equal(torch.cat(reference_latents[1:], 1))
    results, targets = run_fill(batch, variations=2, **settings), batch["canvas"][[0, 0, 2, 2], :, WIDTH:]
    is_changed = (results != targets).any(-1)
    assert is_changed[:, 16:48, 32:80].float().mean() > 0.9
    assert is_changed.sum() == is_changed[:, 16:48, 32:80].sum()


def test_masked_pixels_do_not_affect_result():
    job = build_job("klein", reference_count=1)
    modified_job = job | {"canvas": job["canvas"].masked_fill(job["mask"][..., None] > 0, 1)}
    assert run_fill(job, steps=2).equal(run_fill(modified_job, steps=2))


def test_target_is_first_reference_latent_without_full_reference():
    job = build_job("klein", reference_count=0)
    target, mask = job["canvas"], job["mask"]
    cutout_job = get_checkpoint("klein").build_fill_job(target, mask, target.flip(2), subject_mask=mask, zoom=False)
    for inputs, expected_count in [(job, 1), (cutout_job, 2)]:
        reference_latents = record_forward_passes(inputs, steps=1)[0]["ref_latents"]
        assert len(reference_latents) == expected_count
        assert reference_latents[0].equal(job["vae"].encode(target))
    assert "ref_latents" not in record_forward_passes(job, steps=1, show="references")[0]


@pytest.mark.parametrize("bypass_conditioning", [False, True])
def test_stock_sampler_matches_leftrefill_sampler(bypass_conditioning):
    job = build_job("flux2")
    model, *prompts, latent, _ = call_node(LeftRefillConditioning, **job)
    prompts = (job["positive"], job["negative"]) if bypass_conditioning else prompts
    samples = run_custom_sampler(
        model, *prompts, latent, 1.0, call_node(Flux2Scheduler, steps=3, width=WIDTH, height=HEIGHT)
    )
    merged = call_node(MergeViews, latent={"samples": samples}, layout=job["layout"])
    assert merged["samples"].equal(run_leftrefill_sampler("Flux.2 dev", job, "auto"))
    with pytest.raises(ValueError, match=r"starts from sigma 0\.958.*Flux2Scheduler"):
        run_custom_sampler(
            model,
            *prompts,
            latent,
            1.0,
            call_node(custom.BasicScheduler, model=model, scheduler="ddim_uniform", steps=4),
        )


def test_stitched_hint_is_cropped_to_target(flux_controlnet):
    job = build_job("kontext")

    def compute_residual(hint):
        prompts = {polarity: job[polarity] for polarity in ("positive", "negative")}
        positive, negative = call_node(
            stock.ControlNetApplyAdvanced, **prompts, control_net=flux_controlnet, image=hint
        )
        (step,) = record_forward_passes(job | {"positive": positive, "negative": negative}, steps=1, show="references")
        return step["control"]["input"][0]

    hint = torch.rand(1, HEIGHT, WIDTH, 3)
    stitched = compute_residual(call_node(StitchHint, hint=hint, layout=job["layout"]))
    assert compute_max_error(stitched, compute_residual(hint)) < 1e-5
    assert compute_max_error(stitched, compute_residual(1 - hint)) > 1e-5
    with pytest.raises(ValueError, match="Stitch Hint"):
        compute_residual(hint[:, :, :HEIGHT])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_heatmap_peaks_at_attended_reference_token(name):
    job, settings = build_job(name), {"steps": 2, "show": "target and references"}
    latent, heatmaps, steps = call_node(LeftRefillAttention, **job, **settings)
    assert latent["samples"].equal(call_node(LeftRefillSampler, **job, **settings)["samples"])
    assert heatmaps.shape == (1, HEIGHT, 2 * WIDTH, 3)
    assert len(steps) == 2

    def force_attention(executor, x, sigma, concat, context, control, options, **extras):
        """Align every query with the key at row 1, column 5 of the last reference."""

        def override_attention(backend, query, key, *args, **kwargs):
            key = key.clone()
            key[..., -3 * WIDTH // 16 + 5, :] = 3
            return options[ATTENTION_OVERRIDE_KEY](backend, torch.ones_like(query), key, *args, **kwargs)

        return executor(
            x, sigma, concat, context, control, options | {ATTENTION_OVERRIDE_KEY: override_attention}, **extras
        )

    def add_innermost_wrapper(executor, *args, **kwargs):
        wrappers = executor.class_obj.model_options["transformer_options"]["wrappers"]
        wrappers[WrappersMP.APPLY_MODEL]["test"] = [force_attention]
        return executor(*args, **kwargs)

    model = job["model"].clone()
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "test", add_innermost_wrapper)
    heatmaps = call_node(LeftRefillAttention, **job | {"model": model}, **settings)[1][0]
    row, column = divmod(int((heatmaps[..., 0] - heatmaps[..., 2]).argmax()), 2 * WIDTH)
    assert (row // 16, column // 16) == (1, WIDTH // 16 + 5)


def test_z_image_heatmap_uses_canvas():
    job = build_job("z_image", reference_count=1) | {"steps": 1, "cfg": 1.0, "scheduler": "simple"}
    latent, heatmaps, _ = call_node(LeftRefillAttention, **job)
    assert compute_max_error(latent["samples"], call_node(LeftRefillSampler, **job)["samples"]) < 1e-4
    assert (heatmaps[..., 0] - heatmaps[..., 2]).max() > 0.3


def test_model_without_reference_latents_raises(job):
    flux_fill = build_job("kontext") | {"model": build_random_model("flux")}
    sizes = {"in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 64, "hidden_dim": 64, "n_layers": 1}
    config = {key: value for key, value in (FLUX | NARROW_FLUX | sizes).items() if key in ChromaParams.__annotations__}
    chroma = build_job("kontext") | {"model": build_model(comfy.supported_models.Chroma(config))}
    unsupported_jobs = [
        (job, "UNetModel"),
        (flux_fill, "Flux Fill"),
        (build_job("z_image"), "NextDiT"),
        (chroma, "Chroma"),
    ]
    for unsupported_job, name in unsupported_jobs:
        with pytest.raises(ValueError, match=f"needs Flux.2, Klein, Kontext or Qwen.*{name}"):
            call_node(LeftRefillSampler, **unsupported_job, show="references")
