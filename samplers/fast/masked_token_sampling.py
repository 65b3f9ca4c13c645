"""Masked sampling that computes only the masked tokens, with a KV cache for all other tokens.

Keys and values depend on sigma, so the schedule is split into sigma bins, and each bin starts with one full pass.
That pass runs at the bin's mean sigma: outside the mask, the latent is known in advance at every sigma.
"""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

import torch
from comfy.patcher_extension import WrapperExecutor
from torch.nn.functional import max_pool2d

from ...attention.kv_cache import CachedForwardPass, KVCache, MissingLayerError
from ...families.family import detect_family
from ...families.token_layout import TokenLayout, compute_token_grid, get_patch_size, get_reference_method
from .cache_schedule import CacheRefreshSchedule
from .forecast import SIGMA_EPSILON
from .model_patches import (
    find_control_patches,
    get_patch_state,
    get_replaced_blocks,
    has_block_patches,
    pack_control_hints,
)
from .monitoring import MAX_PACKING_ERROR, RunMonitor
from .token_packing import ModelCall, pack_model_call, pack_tokens, unpack_tokens

FINAL_STEP_MARGIN_FRACTION = 1 / 10  # of the token grid's shorter side
TOKEN_REORDERING_INPUTS = {"view_grid", "token_keep"}  # UltraTex's arguments to Flux


def compute_token_mask(noise_mask: torch.Tensor, patch_size: int, margin: int = 0) -> torch.Tensor:
    """Return the batch union of `noise_mask` [..., H, W] on the token grid, dilated by `margin` tokens."""
    union = (noise_mask > 0).flatten(0, -3).any(0, keepdim=True).float()
    return max_pool2d(max_pool2d(union, patch_size, ceil_mode=True), 2 * margin + 1, 1, margin)[0] > 0


@dataclass(eq=False)
class ConditioningCache:
    """The results of one conditioning's last full pass."""

    kv_cache: KVCache = field(default_factory=dict)
    sigma: float | None = None
    patch_state: tuple[object, ...] = ()
    prediction: torch.Tensor = field(default_factory=torch.Tensor)


class MaskedTokenSampling:
    """State and wrappers of one masked sampling run of a flow model."""

    def __init__(self, network: torch.nn.Module, cache_device: torch.device | None):
        self.has_causal_prefix = detect_family(network).tokens.has_causal_prefix
        self.network, self.patch_size = network, get_patch_size(network)
        self.cache_device, self.monitor = cache_device, RunMonitor()
        self.call_counts: defaultdict[UUID, int] = defaultdict(int)
        # Keyed by (conditioning UUID, call index), since a guidance patch may call the model several times per step.
        self.caches: defaultdict[tuple[UUID, int], ConditioningCache] = defaultdict(ConditioningCache)
        self.uncacheable_keys: set[tuple[UUID, int]] = set()
        self.denoised: torch.Tensor | None = None
        self.refresh_schedule: CacheRefreshSchedule | None = None  # None computes every token

    def run_sampler(
        self, refresh_schedule: CacheRefreshSchedule | None, executor: WrapperExecutor, *args: Any
    ) -> object:
        """Run SAMPLER_SAMPLE, where the latent and its mask are already in the model's scale and on its device."""
        *_, self.latent, self.mask, _ = args
        self.refresh_schedule, self.denoised = refresh_schedule, None
        final_step_margin = max(round(FINAL_STEP_MARGIN_FRACTION * min(self.mask.shape[-2:]) / self.patch_size), 1)
        self.masked_indices, self.final_step_indices = (
            compute_token_mask(self.mask, self.patch_size, margin).flatten().nonzero()[:, 0]
            for margin in (0, final_step_margin)
        )
        self.image_token_count = math.prod(compute_token_grid(self.mask.shape, self.patch_size))
        try:
            return executor(*args)
        finally:
            self.drop_caches(list(self.caches))  # frees the memory before VAE decoding

    def drop_caches(self, keys: list[tuple[UUID, int]]) -> None:
        for key in keys:
            self.caches.pop(key).kv_cache.clear()  # finished passes reference it until a garbage collection

    def predict_noise(self, executor: WrapperExecutor, *args: object, **kwargs: object) -> torch.Tensor:
        self.call_counts.clear()
        self.denoised = denoised = executor(*args, **kwargs)
        return denoised

    def apply_model(self, executor: WrapperExecutor, *args: Any, **model_inputs: object) -> torch.Tensor:
        """Wrap APPLY_MODEL to refresh the caches when sigma enters a new bin, then compute the selected tokens."""
        call = ModelCall(*args, model_inputs=model_inputs)  # type: ignore[misc]
        keys, sigma = [(uuid, self.call_counts[uuid]) for uuid in call.options["uuids"]], float(call.sigma[0])
        self.call_counts.update({uuid: call_index + 1 for uuid, call_index in keys})
        # The shapes differ for an area conditioning, which receives a crop of the latent.
        is_packable = call.x.shape[1:] == self.latent.shape[1:] and not TOKEN_REORDERING_INPUTS & model_inputs.keys()
        if self.refresh_schedule is not None and is_packable and sigma and self.uncacheable_keys.isdisjoint(keys):
            if (prediction := self.predict_with_caches(executor, call, keys, self.refresh_schedule)) is not None:
                return prediction
            self.uncacheable_keys.update(keys)
            self.drop_caches(keys)
        self.monitor.full_pass_count += 1
        return call.run_model(executor)

    def predict_with_caches(
        self, executor: WrapperExecutor, call: ModelCall, keys: list[tuple[UUID, int]], schedule: CacheRefreshSchedule
    ) -> torch.Tensor | None:
        """Return the prediction for `call`, or None if a patch on the model prevents caching."""
        caches, sigma = [self.caches[key] for key in keys], float(call.sigma[0])
        # No memory is reserved for the further call of skip-layer guidance, or of a similar patch.
        if any(call_index for _, call_index in keys) and get_replaced_blocks(call.options):
            return None
        refresh_sigma, patch_state = schedule.find_refresh_sigma(sigma), get_patch_state(call)
        try:
            if any((cache.sigma, cache.patch_state) != (refresh_sigma, patch_state) for cache in caches):
                if not self.try_refresh_caches(executor, call, caches, refresh_sigma):
                    return None
                if abs(refresh_sigma - sigma) < SIGMA_EPSILON:
                    return torch.cat([cache.prediction for cache in caches])
            is_final_step = sigma <= schedule.final_step_sigma + SIGMA_EPSILON
            indices = self.final_step_indices if is_final_step else self.masked_indices
            return self.run_packed_pass(executor, call, caches, indices, is_final_step)
        except MissingLayerError:
            return None

    def extrapolate_call(self, call: ModelCall, target_sigma: float) -> ModelCall:
        """Advance `call`'s latent to `target_sigma` by one Euler step, which is exact outside the mask."""
        x, sigma = call.x.unflatten(0, (-1, len(self.latent))), float(call.sigma[0])
        # Before the first prediction, use the linear MMSE estimate, which reveals no more masked content than `x`.
        x0 = x * (1 - sigma) / ((1 - sigma) ** 2 + sigma**2) if self.denoised is None else self.denoised.to(x)
        x = torch.lerp(torch.lerp(self.latent.to(x), x0, self.mask.to(x)), x, target_sigma / sigma)
        return replace(call, x=x.flatten(0, 1), sigma=torch.full_like(call.sigma, target_sigma))

    def try_refresh_caches(
        self, executor: WrapperExecutor, call: ModelCall, caches: list[ConditioningCache], sigma: float
    ) -> bool:
        """Refill `caches` at `sigma`, and report the old caches' drift. Return False if a patch prevents caching."""
        patch_state, call, stale_prediction = get_patch_state(call), self.extrapolate_call(call, sigma), None
        if is_refill := all(cache.patch_state == patch_state for cache in caches):
            stale_prediction = self.run_packed_pass(executor, call, caches, self.masked_indices)
        is_patched = has_block_patches(call.options)
        if (
            is_refill
            and self.has_causal_prefix
            and not is_patched
            and not executor.class_obj.current_patcher.hook_patches
        ):
            # The cached prefix is still exact, and a packed pass overwrites the cache entries of its tokens.
            all_indices = torch.arange(self.image_token_count)
            prediction = self.run_packed_pass(executor, call, caches, all_indices)
        else:
            self.monitor.full_pass_count += 1
            prediction, skipped_block_count = self.run_cached_pass(executor, call, caches)
            if skipped_block_count > len(get_replaced_blocks(call.options)):  # another pack's forward pass skips them
                return False
        for cache, chunk in zip(caches, prediction.chunk(len(caches)), strict=True):
            cache.sigma, cache.patch_state, cache.prediction = sigma, patch_state, chunk
        if stale_prediction is not None:
            self.monitor.record_drift(self.measure_velocity_error(stale_prediction, prediction, sigma))
        return is_refill or not is_patched or self.verify_packing(executor, call, caches, prediction)

    def verify_packing(
        self, executor: WrapperExecutor, call: ModelCall, caches: list[ConditioningCache], expected: torch.Tensor
    ) -> bool:
        """Return whether a packed pass reproduces the full pass. A patch that uses token positions may prevent that."""
        try:
            prediction = self.run_packed_pass(executor, call, caches, self.masked_indices)
            error = self.measure_velocity_error(prediction, expected, call.sigma[0])
        except (RuntimeError, IndexError):  # the patch's tensors have the full sequence's length
            error = float("inf")
        if not (is_reproduced := error <= MAX_PACKING_ERROR):
            logging.warning("Fast sampling computes every token, since a patch on the model needs the whole image.")
        return is_reproduced

    def measure_velocity_error(
        self, prediction: torch.Tensor, expected: torch.Tensor, sigma: float | torch.Tensor
    ) -> float:
        """Return the RMS velocity difference of two x0 predictions over the masked tokens, for the worst batch item."""
        difference = pack_tokens(prediction - expected, self.masked_indices, self.patch_size)
        return float(difference.flatten(1).square().mean(1).max().sqrt() / sigma)

    def run_packed_pass(
        self,
        executor: WrapperExecutor,
        call: ModelCall,
        caches: list[ConditioningCache],
        indices: torch.Tensor,
        is_final_step: bool = False,
    ) -> torch.Tensor:
        """Return the prediction from the image tokens at `indices`. A short run's final step adds the references."""
        self.monitor.full_pass_count += len(indices) == self.image_token_count
        self.monitor.packed_pass_count += len(indices) < self.image_token_count
        indices = indices.to(call.x.device)
        layout = TokenLayout.from_inputs(self.network, call.x, call.prompt, call.model_inputs)
        # References that are fixed at timestep 0 change little. A network with no reference method fixes them.
        is_timestep_zero = get_reference_method(self.network, call.model_inputs) in (None, "index_timestep_zero")
        keep_references = is_final_step and layout.order == "text first" and not is_timestep_zero
        reference_indices = torch.arange(layout.reference_token_count * keep_references, device=indices.device)
        token_indices = torch.cat([indices, layout.image_token_count + reference_indices])
        packed_call = pack_model_call(self.network, call, indices, keep_references)
        with pack_control_hints(find_control_patches(call.options), indices):
            packed, _ = self.run_cached_pass(executor, packed_call, caches, token_indices)
        # The noise mask discards the unmasked region, but guidance patches such as RescaleCFG include it in statistics.
        return unpack_tokens(packed, torch.cat([cache.prediction for cache in caches]), indices, self.patch_size)

    def run_cached_pass(
        self,
        executor: WrapperExecutor,
        call: ModelCall,
        caches: list[ConditioningCache],
        token_indices: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, int]:
        """Return (the prediction, the number of skipped blocks), for a full pass if `token_indices` is None."""
        layout = TokenLayout.from_inputs(self.network, call.x, call.prompt, call.model_inputs)
        call, kv_caches = call.disable_prefix_cache(), [cache.kv_cache for cache in caches]
        forward_pass = CachedForwardPass(call.options, layout, kv_caches, token_indices, self.cache_device)
        controls = find_control_patches(call.options)
        control_blocks = [block for control in controls for block in control.model_patch.model.control_blocks]
        with forward_pass.attach_to_network(executor.class_obj.diffusion_model, control_blocks):
            prediction = replace(call, options=forward_pass.options).run_model(executor)
        return prediction, forward_pass.skipped_block_count
