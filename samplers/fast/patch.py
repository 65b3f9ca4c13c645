"""The fast sampling MODEL patch, which selects the applicable optimizations at the start of each run."""

import logging
import math
from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from comfy.controlnet import T2IAdapter
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from comfy.sampler_helpers import prepare_mask
from comfy.samplers import CFGGuider

from ...attention.intercept import ATTENTION_OWNER_KEY, SEAMLESS_TILING_KEY, uncompiled
from ...families.conditioning import Options, iter_controlnets
from ...families.family import Z_IMAGE, detect_family
from ...families.schedule import is_flow_model
from ...families.token_layout import get_patch_size
from .backoff import sample_with_backoff
from .cache_schedule import CacheRefreshSchedule
from .forecast import GUIDANCE_INTERVAL, MAX_STEPS_WITHOUT_FORECAST, Forecaster
from .masked_token_sampling import MaskedTokenSampling, compute_token_mask
from .memory import (
    CPU,
    estimate_cache_bytes,
    estimate_token_count,
    get_reference_latents,
    reserve_memory,
    select_cache_device,
)

FAST_SAMPLING_KEY = "easel_fast"
MAX_ACTIVE_TOKEN_FRACTION = 0.4  # of the full sequence; above it, forecasting alone saves as much
MIN_CACHED_STEPS = 3  # with fewer steps, the full pass costs as much as the masked-token passes save
FULL_SEQUENCE_PATCHES = {"attn1_patch", "attn1_output_patch", "post_input"}


def apply_fast_sampling(model: ModelPatcher) -> ModelPatcher:
    """Return a clone of `model` with fast sampling enabled. The patch is idempotent."""
    model = model.clone()
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, FAST_SAMPLING_KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, FAST_SAMPLING_KEY, sample_fast)
    return model


def sample_fast(
    executor: WrapperExecutor,
    noise: torch.Tensor,
    latent: torch.Tensor,
    sampler: object,
    sigmas: torch.Tensor,
    noise_mask: torch.Tensor | None,
    *args: object,
    **kwargs: object,
) -> object:
    """Wrap OUTER_SAMPLE to enable masked-token sampling and forecasting where `sigmas` and `noise_mask` allow."""
    guider = executor.class_obj
    run_sampler = partial(executor, noise, latent, sampler, sigmas, noise_mask, *args, **kwargs)
    if "context_handler" in guider.model_options:
        raise ValueError(
            "Fast sampling does not support Context Windows, which may move between steps. Remove one of them."
        )
    if (schedule := sigmas.tolist()) != sorted(schedule, reverse=True):
        logging.warning("Fast sampling requires descending sigmas, so this run is exact.")
        return run_sampler()
    sampling = None if noise_mask is None else try_enable_masked_token_sampling(guider, schedule, noise, noise_mask)
    forecaster = None
    if len(schedule) - 1 > MAX_STEPS_WITHOUT_FORECAST:
        forecaster = enable_forecasting(guider, schedule, is_always_guided=sampling is not None)
    elif sampling is None:
        logging.warning(
            "Fast sampling has nothing to skip in %d steps or fewer, so this run is exact.", MAX_STEPS_WITHOUT_FORECAST
        )
    if sampling is None:
        return run_sampler()
    refresh_schedule = CacheRefreshSchedule.for_model(guider.model_patcher, schedule, count_references(guider))
    wrapper = partial(sample_with_backoff, sampling, forecaster, refresh_schedule)
    add_run_wrapper(guider.model_options, WrappersMP.SAMPLER_SAMPLE, wrapper)
    return uncompiled(run_sampler)


def enable_forecasting(guider: CFGGuider, sigmas: list[float], is_always_guided: bool) -> Forecaster:
    # A T2I-Adapter caches features at its first batch size and loses them at a smaller one, so it always gets CFG.
    controls = (control for extras in chain(*guider.conds.values()) for control in iter_controlnets(extras))
    is_always_guided |= any(isinstance(control, T2IAdapter) for control in controls)
    # Qwen Image 2.1's prefix cache raises an error unless the prompts recur in a fixed order.
    is_always_guided |= detect_family(guider.model_patcher.model.diffusion_model).tokens.has_causal_prefix
    forecaster = Forecaster(sigmas, is_flow_model(guider.model_patcher), 1 if is_always_guided else GUIDANCE_INTERVAL)
    add_run_wrapper(guider.model_options, WrappersMP.PREDICT_NOISE, forecaster.predict_noise)
    add_run_wrapper(guider.model_options, WrappersMP.CALC_COND_BATCH, forecaster.evaluate_conditionings)
    return forecaster


def add_run_wrapper(options: Options, wrapper_type: str, wrapper: Callable[..., object]) -> None:
    """Add `wrapper` to a guider's per-run copy of `options`, so that its state is released however the run ends."""
    add_wrapper_with_key(wrapper_type, FAST_SAMPLING_KEY, wrapper, options, is_model_options=True)


def try_enable_masked_token_sampling(
    guider: CFGGuider, sigmas: list[float], noise: torch.Tensor, noise_mask: torch.Tensor
) -> MaskedTokenSampling | None:
    """Add the masked-token wrappers to `guider` and return their state, if they are supported and save time."""
    model, options = guider.model_patcher, guider.model_options
    network = model.get_model_object("diffusion_model")
    if not is_packable(network, noise, count_references(guider)) or len(sigmas) <= MIN_CACHED_STEPS:
        return None
    # Other guider classes may store their scales outside `cfg`.
    uses_negative = (
        type(guider) is not CFGGuider or not math.isclose(guider.cfg, 1) or options.get("disable_cfg1_optimization")
    )
    token_counts = [
        estimate_token_count(network, noise, extras)
        for name, conds in guider.conds.items()
        for extras in conds
        if uses_negative or name != "negative"
    ]
    token_mask = compute_token_mask(prepare_mask(noise_mask, noise.shape, CPU), get_patch_size(network))
    # ComfyUI already caches a causal prefix, so only the image's tokens can be saved.
    computed_count = token_mask.numel() if detect_family(network).tokens.has_causal_prefix else token_counts[0]
    if not 0 < token_mask.sum() <= MAX_ACTIVE_TOKEN_FRACTION * computed_count:
        return None
    if has_full_sequence_patch(network, options):
        logging.warning(
            "Fast sampling cannot skip unmasked tokens with Flux KV Cache, EasyCache, SeamlessTiling or a patch "
            "that rearranges attention. Remove that node for the full speedup."
        )
        return None
    cache_bytes = estimate_cache_bytes(model, len(noise), token_counts)
    if (cache_device := select_cache_device(cache_bytes, model.load_device)) is None:
        logging.warning(
            "Fast sampling's %.1f GB KV cache exceeds the available memory. For the full speedup, use a smaller image "
            "or batch size, or fewer references.",
            cache_bytes / 1e9,
        )
        return None

    if is_on_model_device := cache_device == model.load_device:
        add_run_wrapper(options, WrappersMP.PREPARE_SAMPLING, partial(reserve_memory, cache_bytes))
    else:
        logging.info(
            "Fast sampling keeps its %.1f GB KV cache in RAM, which is slower than the GPU.", cache_bytes / 1e9
        )
    sampling = MaskedTokenSampling(network, None if is_on_model_device else cache_device)
    add_run_wrapper(options, WrappersMP.PREDICT_NOISE, sampling.predict_noise)
    add_run_wrapper(options, WrappersMP.APPLY_MODEL, sampling.apply_model)
    return sampling


def is_packable(network: torch.nn.Module, latent: torch.Tensor, reference_count: int) -> bool:
    """Return whether `network` is a known transformer with a known token layout, for one image per batch item."""
    family = detect_family(network)
    if family is Z_IMAGE and (latent.ndim > 4 or reference_count):
        return False
    return bool(family.tokens.joint_blocks) and math.prod(latent.shape[2:-2]) == 1


def count_references(guider: CFGGuider) -> int:
    return max(len(get_reference_latents(extras)) for extras in chain(*guider.conds.values()))


def has_full_sequence_patch(network: torch.nn.Module, options: Options) -> bool:
    """Return whether the model `options` contain a patch that requires every token in every pass."""
    transformer_options = options["transformer_options"]
    return bool(
        get_wrappers_with_key(WrappersMP.APPLY_MODEL, ATTENTION_OWNER_KEY, transformer_options)
        or transformer_options.get(SEAMLESS_TILING_KEY)
        or "easycache" in transformer_options
        or transformer_options.get("patches", {}).keys() & FULL_SEQUENCE_PATCHES
        or (detect_family(network) is Z_IMAGE and transformer_options.get("patches"))  # its ControlNets attend
    )
