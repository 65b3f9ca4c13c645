"""IPM's initial state: a composition, or its interpolation with standard sampling (Han et al., ICCV 2025)."""

from dataclasses import dataclass

import latent_preview
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy.utils import common_upscale
from torch.nn import functional

from ...families.conditioning import Latent
from ...families.inpainting import encode_images
from ...families.schedule import (
    check_full_noise,
    compute_sigmas,
    get_fixed_sigmas,
    get_sigma_at_fraction,
    has_external_schedule,
    subsample_sigmas,
)
from ...imaging.core.geometry import Size
from ...imaging.core.resize import resize_tensor
from ...imaging.core.validation import validate_finite
from .composition import apply_low_pass, clear_subject_margin
from .outpainting import Outpainting
from .request import InitLatentRequest, validate_request

DRAFT_STEPS = 4
# In latent pixels. A composition has no finer detail, and a full-size decode would cost as much as several steps.
MAX_PREVIEW_LATENT_SIZE = 16


@dataclass(frozen=True, eq=False)
class InitialState:
    scene: Outpainting
    sigmas: torch.Tensor
    latent: Latent
    preview: torch.Tensor


def split_schedule(
    model: ModelPatcher, scheduler: str, steps: int, start: float, latent: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sigmas before and after the sampling fraction `start`. Each part has at least one step."""
    sigmas = compute_sigmas(model, scheduler, steps, latent=latent)
    if has_external_schedule(model) or get_fixed_sigmas(model, scheduler) is not None:
        index = min(max(round(start * steps), 1), steps - 1)  # the model's own table does not describe these sigmas
    else:
        index = 1 + int((sigmas[1:-1] - get_sigma_at_fraction(model, start)).abs().argmin())
    return sigmas[: index + 1], sigmas[index:]


def compute_draft_sigmas(request: InitLatentRequest, step_count: int, latent: torch.Tensor) -> torch.Tensor:
    """Return a whole schedule of `step_count` steps. A fixed schedule is subsampled, to stay on its sigmas."""
    if (fixed_sigmas := get_fixed_sigmas(request.model, request.scheduler)) is not None:
        return subsample_sigmas(fixed_sigmas, step_count)
    return compute_sigmas(request.model, "simple", step_count, latent=latent)


def compute_initial_state(request: InitLatentRequest) -> InitialState:
    """Return the state at `request.start`, composed from the backdrop, else the policy, else a draft sample."""
    canvas, mask = validate_request(request)
    scene = Outpainting.from_canvas(request.model, request.vae, (request.positive, request.negative), canvas, mask)
    latent = scene.inpainting.latent["samples"]
    skipped_sigmas, sigmas = split_schedule(request.model, request.scheduler, request.steps, request.start, latent)
    if request.hybrid < 1:
        check_full_noise(request.model, skipped_sigmas, request.scheduler, "`scheduler` to `simple`, or `hybrid` to 1")

    def sample_from_noise(sigmas: torch.Tensor, cfg: float, sampler_name: str) -> torch.Tensor:
        progress = latent_preview.prepare_callback(request.model, len(sigmas) - 1)
        return scene.sample_interval(scene.inpainting.latent, request.seed, sigmas, cfg, sampler_name, progress)

    if request.hybrid == 0:
        composition = torch.zeros_like(scene.subject_latent)
    elif request.backdrop is not None:
        backdrop = common_upscale(
            request.backdrop[..., :3].movedim(-1, 1), *Size.from_image(canvas)[::-1], "area", "center"
        )
        composition = apply_low_pass(scene.to_model_space(encode_images(request.vae, backdrop.movedim(1, -1))))
    elif request.policy is not None:
        composition = request.policy.predict_composition(scene)
    else:
        # The draft takes fewer steps than IPM skips, so it adds no time. CFG would overshoot in so few steps.
        draft_steps = max(1, min(DRAFT_STEPS, len(skipped_sigmas) - 2))
        draft = sample_from_noise(compute_draft_sigmas(request, draft_steps, latent), 1.0, "euler")
        composition = apply_low_pass(clear_subject_margin(draft, scene.subject_alpha))
    state = scene.build_initial_state(composition, request.seed, sigmas[0])
    if request.hybrid < 1:
        state = torch.lerp(sample_from_noise(skipped_sigmas, request.cfg, request.sampler_name), state, request.hybrid)
    validate_finite(
        state, "latent", "If the model or VAE overflows in half precision, start ComfyUI with --force-fp32."
    )
    return InitialState(
        scene, sigmas, scene.build_latent(state), render_preview(scene, state, request.vae, canvas, mask)
    )


def render_preview(
    scene: Outpainting, state: torch.Tensor, vae: VAE, canvas: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Decode `state` [B, C, H, W] at low resolution, and composite it over `canvas` inside `mask`."""
    preview_size = Size(*(min(length, MAX_PREVIEW_LATENT_SIZE) for length in state.shape[-2:]))
    images = vae.decode(scene.to_vae_space(functional.adaptive_avg_pool2d(state, preview_size))).flatten(0, -4)
    backgrounds = torch.stack([resize_tensor(image[..., :3], Size.from_image(canvas), "bilinear") for image in images])
    return torch.lerp(canvas, backgrounds, mask[..., None])
