"""The guided model as an ODE velocity dx/dsigma. For eps and v-prediction models, that is the predicted noise."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import torch
from comfy.controlnet import ControlBase
from comfy.patcher_extension import WrappersMP
from comfy.samplers import CFGGuider, encode_model_conds

from ...families.conditioning import DISABLED_PREFIX_CACHE, PREFIX_CACHE_KEY, Extras, Options
from ...families.support import is_step_distilled
from ...imaging.core.geometry import Size
from ..fast.patch import FAST_SAMPLING_KEY
from ..seeded import ProgressCallback
from .conditioning_transforms import restore_raw_prompts, transform_extras
from .transforms import Branch, Transform

MAX_CHUNK_LATENT_PIXELS = 4 * 64 * 64  # four frames of 512 px, or one of 1024 px
MAX_CHUNK_FRAME_COUNT = 16
CONDITIONING_CACHE_SIZE = 8  # the source and the edit under each of four rotations
REFERENCE_KV_KEY = "ref_kv"  # in `model_conds`: MOSS-Image's reference keys and values, 2 GB per prompt at 1 MP


def compute_chunk_size(latent: torch.Tensor) -> int:
    """Return how many frames of `latent` go into one model call."""
    return max(1, min(MAX_CHUNK_FRAME_COUNT, MAX_CHUNK_LATENT_PIXELS // math.prod(latent.shape[2:])))


def get_identity_branches(latent: torch.Tensor) -> list[Branch]:
    return [Branch(Transform(Size(*latent.shape[-2:])))]


def has_reference_kv(conds: dict[str, list[Extras]]) -> bool:
    return any(REFERENCE_KV_KEY in extras["model_conds"] for extras in chain(*conds.values()))


class VelocityModel:
    """Created inside a Sampler for one run. Latents stay on the CPU; one chunk of frames at a time is on the device."""

    def __init__(
        self, guider: CFGGuider, extra_args: Options, callback: ProgressCallback | None, preview_frame_count: int
    ):
        options = extra_args["model_options"].get("transformer_options", {})
        has_fast_sampling = FAST_SAMPLING_KEY in options.get("wrappers", {}).get(WrappersMP.OUTER_SAMPLE, {})
        if has_fast_sampling or "easycache" in options:
            raise ValueError(
                f"`model` is patched by {'Fast Sampling' if has_fast_sampling else 'EasyCache or LazyCache'}, which "
                "reuses earlier steps' predictions and so makes an inversion irreversible. "
                "Connect the model from before that node."
            )
        self.guider, self.extra_args, self.callback = guider, extra_args, callback
        self.preview_frame_count = preview_frame_count
        # Qwen Image 2.1's prefix cache raises unless prompts recur in a fixed order, which transforms and probes break.
        model_options = extra_args["model_options"] | {"transformer_options": options | DISABLED_PREFIX_CACHE}
        self.guider_kwargs = {"model_options": model_options, "seed": extra_args["seed"]}
        self.device = guider.model_patcher.load_device
        self.is_step_distilled = is_step_distilled(guider.model_patcher)
        self.conds = {
            name: restore_raw_prompts(conds, guider.original_conds[name]) for name, conds in guider.conds.items()
        }
        for extras in chain(*self.conds.values()):
            extras["model_conds"].pop(REFERENCE_KV_KEY, None)  # unused, since every call encodes the prompts again
        self.conditioning_cache: dict[tuple[object, ...], dict[str, list[Extras]]] = {}

    def get_input_scale(self, sigma: float) -> float:
        """Return the factor by which ComfyUI scales the network's input at `sigma`."""
        return float(self.guider.inner_model.model_sampling.calculate_input(torch.tensor(sigma), torch.ones(())))

    def predict_velocity(
        self,
        x: torch.Tensor,
        sigma: float,
        frames: range,
        branches: Sequence[Branch],
        prompt_names: Mapping[str, str] | None = None,
    ) -> torch.Tensor:
        """Return the velocity of `x[frames]` at `sigma`, averaged over `branches`.

        `prompt_names` maps each of the guider's roles, such as "positive", to a key of `conds`.
        """
        chunk, velocities = x[frames.start : frames.stop].to(self.device), []
        for branch in branches:
            model_input = branch.transform.apply(chunk + torch.as_tensor(branch.offset).to(chunk))
            self.guider.conds = self.encode_conditioning(
                prompt_names or {name: name for name in self.conds}, frames, branch.transform, model_input
            )
            try:
                denoised = self.guider(
                    model_input, model_input.new_full((len(model_input),), sigma), **self.guider_kwargs
                )
            finally:
                self.guider.conds = self.conds
            velocities.append(branch.transform.apply_inverse((model_input - denoised) / sigma))
        velocity = torch.stack(velocities).mean(0).cpu()
        if not velocity.isfinite().all():
            raise ValueError(
                f"`model` returned NaN or infinite values at sigma {sigma:.3g}. If it overflows in half precision, "
                "start ComfyUI with --force-upcast-attention or --bf16-unet; otherwise lower `cfg`."
            )
        return velocity

    def encode_conditioning(
        self, prompt_names: Mapping[str, str], frames: range, transform: Transform, model_input: torch.Tensor
    ) -> dict[str, list[Extras]]:
        """Return the conditioning for `frames` under `transform`, by role.

        It is re-encoded, so that the model derives its inpainting channels and sizes from the transformed inputs.
        """
        key = (*prompt_names.values(), frames, transform)
        if key not in self.conditioning_cache:
            # Only the current chunk's hints are cached, so that device memory does not grow with the frame count.
            chunk_entries = [
                (entry_key, entry)
                for entry_key, entry in self.conditioning_cache.items()
                if entry_key[-2] == frames and not has_reference_kv(entry)
            ]
            self.conditioning_cache = {}  # frees the dropped entries first
            control_copies: dict[int, ControlBase] = {}
            conds = {
                role: encode_model_conds(
                    self.guider.inner_model.extra_conds,
                    [
                        transform_extras(extras, frames, transform, model_input, control_copies)
                        for extras in self.conds[name]
                    ],
                    model_input,
                    self.device,
                    role,
                    latent_image=torch.zeros_like(model_input),
                    denoise_mask=None,
                    seed=self.extra_args["seed"],
                    latent_shapes=[model_input.shape],
                )
                for role, name in prompt_names.items()
            }
            for extras in chain(*conds.values()):
                extras["model_conds"].pop(PREFIX_CACHE_KEY, None)
            self.conditioning_cache = dict([*chunk_entries[1 - CONDITIONING_CACHE_SIZE :], (key, conds)])
        return self.conditioning_cache[key]

    def compute_step_mask(self, sigma: float, mask: torch.Tensor, sigmas: list[float]) -> torch.Tensor:
        """Apply the model's `denoise_mask_function`, if any, to `mask` at `sigma`.

        Differential Diffusion's function thresholds a soft mask, so that the binary mask grows as `sigma` falls.
        """
        if (mask_function := self.extra_args["model_options"].get("denoise_mask_function")) is None:
            return mask
        options = {"model": self.guider, "sigmas": torch.tensor(sigmas[::-1], device=self.device)}
        return mask_function(
            torch.tensor([sigma], device=self.device), mask.to(self.device), extra_options=options
        ).cpu()

    def report_progress(
        self, step: int, step_count: int, x: torch.Tensor, sigma: float, velocity: torch.Tensor
    ) -> None:
        """Call `callback` with the clean prediction for the first `preview_frame_count` frames."""
        if self.callback is not None:
            frames = slice(self.preview_frame_count)
            self.callback(step, (x[frames] - sigma * velocity[frames]).to(self.device), x, step_count)
