"""LeftRefill inpainting (Cao et al., CVPR 2024), as a model, prompts and a latent that any sampler can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ...attention.cross_view import AttentionObserver, attend_to_all_references, attend_to_reference_latents
from ...attention.intercept import intercept_attention
from ...embeddings.lora import REQUIRED_LORA_KEY
from ...families.compatibility import check_prompts, check_vae
from ...families.conditioning import Conditioning, Latent
from ...families.inpainting import InpaintingInputs, dilate_thin_regions, encode_inpainting
from ...families.presets import SamplerSettings, get_preset, resolve_settings
from ...families.schedule import (
    MIN_FLOW_START_SIGMA,
    check_full_noise,
    check_sigma_grid,
    check_stock_sigmas,
    compute_sigmas,
    get_sigma_table,
    is_flow_model,
)
from ...families.support import can_sample_batch, check_image_model
from ...imaging.core.geometry import Size
from ...imaging.core.mask_inputs import parse_masks
from ...imaging.core.masks import MASK_THRESHOLD
from ...imaging.pipelines.canvas.layout import Layout
from ..seeded import create_progress_callbacks, sample_latent
from .controlnet import restrict_controlnets_to_target
from .job import RefillJob
from .multi_reference import (
    PREPARED_PROMPT_KEY,
    count_cross_attending_views,
    expand_prompt_to_canvases,
    patch_shared_target,
)
from .reference_latents import (
    attach_references,
    build_target_only_layout,
    check_canvas_support,
    get_reference_images,
    should_include_target,
    should_use_reference_latents,
)

REFILL_WRAPPER_KEY, ATTENTION_MAP_PATCH_NAME = "easel_refill", "The attention map"


@dataclass(frozen=True, eq=False)
class PreparedRefill:
    """A sampler's inputs: the patched model, the (positive, negative) prompts and the initial latent."""

    model: ModelPatcher
    prompts: tuple[Conditioning, Conditioning]
    latent: Latent
    view_count: int  # batch items of `latent` per target


def resolve_sampling(job: RefillJob, requested_settings: SamplerSettings) -> SamplerSettings:
    """Resolve the automatic values in `requested_settings`. Raise if the model does not support the schedule."""
    check_canvas_support(job.model, job.layout, job.show)
    settings = resolve_settings(job.model, get_preset(job.model, job.positive), requested_settings)
    sigmas = compute_sigmas(job.model, settings.scheduler, settings.steps, settings.sampler_name, settings.denoise)
    if settings.denoise >= 1:
        remedy_message = "`scheduler` and `sampler_name` to `auto`, `steps` to 0 and `cfg` to -1 for the model's preset"
        check_full_noise(job.model, sigmas, settings.scheduler, remedy_message)
    check_sigma_grid(job.model, sigmas)
    return settings


def prepare_refill(job: RefillJob, denoise: float, observer: AttentionObserver | None = None) -> PreparedRefill:
    """Validate `job`, encode its canvases and patch a clone of its model.

    If `denoise` is below 1, the latent includes the image under the mask. `observer` receives the queries and keys of
    each self-attention layer.
    """
    model, layout = job.model.clone(), job.layout
    mask = (parse_masks(job.mask, "mask") > MASK_THRESHOLD).float()
    layout.validate_shape("canvas", tuple(job.canvas.shape[:-1]))
    layout.validate_shape("mask", tuple(mask.shape))
    check_canvas_support(model, layout, job.show)
    check_vae(model, job.vae)
    uses_reference_latents = should_use_reference_latents(model, job.positive, job.show)
    sampled_layout = build_target_only_layout(layout) if uses_reference_latents else layout
    check_image_model(model, sampled_layout.batch_size, "LeftRefill Sampler samples several targets in turn.")
    check_prompts(model, [*job.positive, *job.negative])

    include_target = uses_reference_latents and should_include_target(job.positive, layout, job.show)
    # An edit instruction refers to images by number, so unrelated references are kept when the target is included.
    canvases = job.canvas[slice(None) if include_target else layout.input_batch_indices, ..., :3].float()
    if uses_reference_latents:
        if observer is not None:
            intercept_attention(
                model,
                ATTENTION_MAP_PATCH_NAME,
                partial(attend_to_reference_latents, views=layout.view_count, observer=observer),
            )
        targets, target_masks = (batch[:: layout.view_count, :, layout.seam_column :] for batch in (canvases, mask))
        (positive, negative), inpainting = attach_references(
            job,
            encode_inpainting(model, job.vae, targets, target_masks, denoise),
            get_reference_images(canvases, layout, include_target),
        )
    else:
        patch_multi_reference(model, job, observer)
        positive, negative = job.positive, job.negative
        inpainting = encode_inpainting(model, job.vae, canvases, dilate_thin_regions(mask, job.vae), denoise)
    model.add_wrapper_with_key(
        WrappersMP.OUTER_SAMPLE,
        REFILL_WRAPPER_KEY,
        build_validation_wrapper(layout, inpainting, denoise, uses_reference_latents),
    )
    prompts = [expand_prompt_to_canvases(prompt, extras, sampled_layout) for prompt, extras in (*positive, *negative)]
    restrict_controlnets_to_target([extras for _, extras in prompts], layout, uses_reference_latents)
    inpainting_prompts = inpainting.apply_to_prompts(prompts[: len(positive)], prompts[len(positive) :])
    return PreparedRefill(model, inpainting_prompts, inpainting.latent, sampled_layout.view_count)


def patch_multi_reference(model: ModelPatcher, job: RefillJob, observer: AttentionObserver | None) -> None:
    """Patch `model` so that all the canvases of a target generate one shared right half."""
    view_count = count_cross_attending_views(job.positive, job.layout)
    if view_count > 1 or observer is not None:
        patch_name = "Filling from several references" if observer is None else ATTENTION_MAP_PATCH_NAME
        intercept_attention(model, patch_name, partial(attend_to_all_references, views=view_count, observer=observer))
    if job.layout.view_count > 1:
        patch_shared_target(model, job.layout)


def build_validation_wrapper(
    layout: Layout, inpainting: InpaintingInputs, denoise: float, uses_reference_latents: bool
) -> Callable[..., torch.Tensor]:
    """Return an OUTER_SAMPLE wrapper that validates and adapts the inputs connected after `prepare_refill`.

    These are a downstream ControlNet, and a stock sampler's latent, sigmas and prompts.
    """
    sampled_layout = build_target_only_layout(layout) if uses_reference_latents else layout
    canvas_latent = inpainting.latent["samples"]

    def validate_and_sample(
        executor: WrapperExecutor,
        noise: object,
        latent: torch.Tensor,
        sampler: object,
        sigmas: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        model, all_extras = executor.class_obj.model_patcher, list(chain(*executor.class_obj.conds.values()))
        check_latent(latent, canvas_latent)
        if denoise >= 1 and is_partial_schedule(model, sigmas) and latent.equal(canvas_latent):
            raise ValueError(
                f"The sampler starts midway, at sigma {sigmas[0]:.3f}, but `latent` was encoded for `denoise` 1 and "
                "has no image under the mask. Give LeftRefill Conditioning the same `denoise` as the sampler."
            )
        if denoise >= 1 and is_flow_model(model) and sigmas[0] < MIN_FLOW_START_SIGMA and latent.equal(canvas_latent):
            raise ValueError(
                f"The sampler starts from sigma {sigmas[0]:.3f}, and this model must start from 1. Use the `simple` "
                "scheduler or Flux2Scheduler, and give LeftRefill Conditioning the same `denoise` as the sampler."
            )
        check_stock_sigmas(model, sigmas, denoise)
        for extras in all_extras:
            if REQUIRED_LORA_KEY in extras:
                extras[REQUIRED_LORA_KEY].check_applied(model)
            # This prompt bypassed LeftRefill Conditioning.
            if PREPARED_PROMPT_KEY not in extras and latent.equal(canvas_latent):
                prompt, prepared_extras = expand_prompt_to_canvases(extras["cross_attn"], extras, sampled_layout)
                extras.update(inpainting.extend_extras(prepared_extras), cross_attn=prompt)
        check_prompts(model, [(extras.get("cross_attn"), extras) for extras in all_extras])
        restrict_controlnets_to_target(all_extras, layout, uses_reference_latents)
        return executor(noise, latent, sampler, sigmas, *args, **kwargs)

    return validate_and_sample


def check_latent(latent: torch.Tensor, canvas_latent: torch.Tensor) -> None:
    """Raise if the sampler's `latent` is empty, or differs from `canvas_latent` in aspect ratio or batch size."""
    if not Size(*latent.shape[-2:]).has_same_aspect_ratio(Size(*canvas_latent.shape[-2:])) or (
        canvas_latent.any() and not latent.any()
    ):
        raise ValueError(
            f"The sampler's latent is empty or of another shape: it is {list(latent.shape)} and the encoded canvas is "
            f"{list(canvas_latent.shape)}. Connect LeftRefill Conditioning's `latent` instead."
        )
    if len(latent) != len(canvas_latent) > 1:
        raise ValueError(
            f"The sampler's latent has a batch size of {len(latent)} but `canvas` has {len(canvas_latent)}. "
            "Connect LeftRefill Conditioning's `latent` unchanged; LeftRefill Sampler makes variations."
        )


def is_partial_schedule(model: ModelPatcher, sigmas: torch.Tensor) -> bool:
    """Return whether `sigmas` skips the start of the model's schedule, as `denoise` below 1 does.

    Some schedulers start one step below the maximum sigma, so the initial gap must clearly exceed one step.
    """
    sigma_table = get_sigma_table(model)
    timesteps = torch.searchsorted(sigma_table, torch.cat([sigma_table[-1:], sigmas[:-1].cpu()]))
    timestep_gaps = -timesteps.diff()
    return len(sigmas) > 2 and bool(
        timestep_gaps[0] > 1.5 * timestep_gaps[1:].max() and timestep_gaps[0] > 0.1 * timesteps[0]
    )


def sample_job(job: RefillJob, settings: SamplerSettings, variation_count: int) -> Latent:
    """Prepare and sample `job`. A model that takes no batch samples each target separately, from the same seeds."""
    jobs = [job] if can_sample_batch(job.model) else job.split_by_target()
    latents = (sample_refill(prepare_refill(part, settings.denoise), settings, variation_count) for part in jobs)
    return {"samples": torch.cat([latent["samples"] for latent in latents])}


def sample_refill(refill: PreparedRefill, settings: SamplerSettings, variation_count: int = 1) -> Latent:
    """Sample `variation_count` results per target, target-major. `settings` comes from `resolve_sampling`.

    Variation i uses seed + i. Variations run sequentially, so memory does not grow with `variation_count`.
    """
    canvas_latent = refill.latent["samples"]
    sigmas = compute_sigmas(
        refill.model, settings.scheduler, settings.steps, settings.sampler_name, settings.denoise, canvas_latent
    )
    sample_variation = partial(
        sample_latent, refill.model, refill.prompts, refill.latent, sigmas, settings.cfg, settings.sampler_name
    )
    seeds_and_callbacks = enumerate(
        create_progress_callbacks(refill.model, len(sigmas) - 1, variation_count), settings.seed
    )
    return {
        "samples": torch.stack(
            [sample_variation(seed, progress)[:: refill.view_count] for seed, progress in seeds_and_callbacks], 1
        ).flatten(0, 1)
    }
