"""The inputs of IPM Init Latent, and their validation before encoding and sampling."""

from dataclasses import dataclass, replace

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ...families.compatibility import check_prompts, check_vae
from ...families.conditioning import Conditioning, iter_controlnets
from ...families.family import SamplerPreset, detect_family
from ...families.presets import SamplerSettings, get_general_preset, resolve_settings
from ...families.reference_checks import check_prompt_references
from ...families.schedule import check_sigma_grid, compute_sigmas
from ...families.support import check_image_model
from ...imaging.core.geometry import Box, Size
from ...imaging.core.mask_inputs import parse_masks_for_images, parse_optional_masks
from ...imaging.core.masks import MASK_THRESHOLD
from ...imaging.core.resize import resize_tensor
from ...imaging.core.validation import validate_batch_size, validate_images
from ...imaging.pipelines.outpainting.placement import CANVAS_SIZE_MULTIPLE
from .policy import InputSpace, Policy

DEFAULT_SCENE_CFG = 5.0
SCENE_PRESET = SamplerPreset(20, DEFAULT_SCENE_CFG)


@dataclass(frozen=True, eq=False)
class InitLatentRequest:
    """The node's inputs. The field names are socket names."""

    model: ModelPatcher
    vae: VAE
    positive: Conditioning
    negative: Conditioning
    image: torch.Tensor
    mask: torch.Tensor
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str
    start: float
    hybrid: float
    policy: Policy | None = None
    backdrop: torch.Tensor | None = None


def resolve_scene_settings(model: ModelPatcher, settings: SamplerSettings) -> SamplerSettings:
    return resolve_settings(model, get_general_preset(model, SCENE_PRESET), settings)


def resolve_request(request: InitLatentRequest) -> InitLatentRequest:
    """Return `request` with its automatic widget values resolved."""
    if request.steps == 1:
        raise ValueError(
            "`steps` is 1, but `start` skips at least one step. Set it to 2 or more, or to 0 for automatic."
        )
    requested = SamplerSettings(request.seed, request.steps, request.cfg, request.sampler_name, request.scheduler, 1)
    settings = resolve_scene_settings(request.model, requested)
    return replace(
        request,
        steps=settings.steps,
        cfg=settings.cfg,
        sampler_name=settings.sampler_name,
        scheduler=settings.scheduler,
    )


def check_canvas_reference(request: InitLatentRequest, latent_size: Size) -> None:
    """Reject incomplete references, and a first one that is the canvas as resized or rounded by the prompt's node."""
    family = detect_family(request.model.model.diffusion_model)
    if family.references.node_name is not None:
        for _, extras in (*request.positive, *request.negative):
            check_prompt_references(family, 0, extras)
    if family.references.size_remedy is None:
        return
    for references in filter(None, (extras.get(family.references.key) for _, extras in request.positive)):
        size = Size(*references[0].shape[-2:])
        is_rounded = max(abs(size.height - latent_size.height), abs(size.width - latent_size.width)) == 1
        if is_rounded or (size != latent_size and size.has_same_aspect_ratio(latent_size)):
            raise ValueError(
                f"The prompt's first image has a latent of {size} but `image`'s is {latent_size}, which shifts "
                f"{family.name}'s result. Set Place Subject's `width` and `height` to multiples of 32, and in "
                f"{family.references.node_name} {family.references.size_remedy}."
            )


def validate_request(request: InitLatentRequest) -> tuple[torch.Tensor, torch.Tensor]:
    """Validate `request`, and return canvases [B, H, W, 3] and masks [B, H, W], cropped as by VAE Encode."""
    image = validate_images(request.image, "image")
    if parse_optional_masks(request.mask, "mask") is None:
        raise ValueError("`mask` is empty, so there is nothing to paint. Connect Place Subject's `mask`.")
    masks = parse_masks_for_images(request.mask, image, "mask", "image")
    batch_size = max(len(image), len(masks))
    check_image_model(request.model, batch_size)
    check_sigma_grid(request.model, compute_sigmas(request.model, request.scheduler, request.steps))
    check_vae(request.model, request.vae)
    check_prompts(request.model, [*request.positive, *request.negative])
    if request.policy is not None:
        if request.backdrop is not None:
            raise ValueError(
                "`policy` and `backdrop` are both connected, and each defines the composition. Disconnect one of them."
            )
        if (space := InputSpace.from_model(request.model, request.positive[0][0])) != request.policy.space:
            raise ValueError(
                f"The policy is for {request.policy.space}, but the model is {space}. "
                "Train a policy for this model, or disconnect `policy`."
            )
    if request.hybrid == 1 and not (request.policy is None and request.backdrop is None):
        controls = (control for _, extras in request.positive for control in iter_controlnets(extras))
        if any(control.timestep_percent_range[1] <= request.start for control in controls):
            raise ValueError(
                f"A ControlNet ends before sampling starts at `start`={request.start:g}, so it has no effect. "
                "Increase its `end_percent`, or decrease `start`."
            )
    if request.backdrop is not None:
        validate_batch_size("backdrop", len(validate_images(request.backdrop, "backdrop")), "image", batch_size)
    masks = (
        torch.stack([resize_tensor(mask[..., None], Size.from_image(image), "bilinear") for mask in masks])
        > MASK_THRESHOLD
    )
    stacked_inputs = torch.cat(
        [image[..., :3].cpu().expand(batch_size, -1, -1, -1), masks.expand(batch_size, -1, -1, -1)], -1
    ).float()
    downscale_factor = request.vae.spacial_compression_encode()
    crop_box = Box.from_vae_crop(Size.from_image(stacked_inputs), downscale_factor)
    if crop_box.size != Size.from_image(stacked_inputs) and downscale_factor > CANVAS_SIZE_MULTIPLE:
        raise ValueError(
            f"`image` is {Size.from_image(stacked_inputs)}, and the VAE's downscale factor is {downscale_factor}. "
            f"Set Place Subject's `width` and `height` to multiples of {downscale_factor}."
        )
    check_canvas_reference(request, Size(*(length // downscale_factor for length in crop_box.size)))
    row_slice, column_slice = crop_box.slices
    return stacked_inputs[:, row_slice, column_slice, :3], stacked_inputs[:, row_slice, column_slice, 3]
