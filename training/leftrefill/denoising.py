"""The diffusion loss on LeftRefill's canvases, computed through a differentiable copy of the U-Net."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch.nn import functional

from ...attention.cross_view import attend_across_views, attend_to_all_references
from ...attention.intercept import AttentionInterceptor
from ...attention.override import ATTENTION_OVERRIDE_KEY
from ...families.conditioning import Options
from ...families.inpainting import encode_images, encode_inpainting
from ...samplers.leftrefill.multi_reference import get_target_halves, replace_target_halves
from .prompts import LearnedPrompt, TextEncoders
from .tasks import CanvasExample

PROMPT_DROPOUT_PROBABILITY = 0.15  # the authors' value for novel views; only a trainable U-Net needs it
UNMASKED_LOSS_WEIGHT = 0.1  # outside the inpainting mask, where the model only has to copy its input


@dataclass(frozen=True, eq=False)
class DenoisingObjective:
    model: ModelPatcher
    vae: VAE
    unet: torch.nn.Module
    encoders: TextEncoders
    prompt: LearnedPrompt
    dtype: torch.dtype
    has_prompt_dropout: bool

    def compute_loss(self, batch: Sequence[tuple[CanvasExample, random.Random]]) -> torch.Tensor:
        """Return the mask-weighted mean squared error of the model's prediction, summed over the examples of `batch`.

        Each example is paired with its random generator, so its loss is independent of the rest of the batch.
        """
        examples, rngs = zip(*batch, strict=True)
        view_count, device = len(examples[0].canvases), self.model.load_device
        canvases, masks = (
            torch.cat([getattr(example, name) for example in examples]) for name in ("canvases", "masks")
        )
        has_poses = examples[0].pose_changes is not None
        pose_changes = torch.cat([example.pose_changes for example in examples]).to(device) if has_poses else None
        sampling = self.model.get_model_object("model_sampling")

        clean, concat_channels = self.encode_canvases(canvases, masks)
        generators = [torch.Generator().manual_seed(rng.getrandbits(63)) for rng in rngs]
        noise = torch.cat(
            [torch.randn(view_count, *clean.shape[1:], generator=generator) for generator in generators]
        ).to(device)
        times = [time for rng in rngs for time in sample_noise_times(rng, view_count, has_poses)]
        sigma = torch.tensor([min(sampling.percent_to_sigma(time), float(sampling.sigma_max)) for time in times])
        sigma = sigma.clamp(min=float(sampling.sigma_min)).to(device)
        if not has_poses:  # as in sampling, all canvases of an example share one target half
            clean, noise = (
                replace_target_halves(latent, get_target_halves(latent, view_count)[:, :1], view_count)
                for latent in (clean, noise)
            )
        noisy = clean + sigma.view(-1, 1, 1, 1) * noise

        context, pooled = self.encode_prompts(view_count, pose_changes, rngs)
        handler = partial(attend_across_views, causal=True) if has_poses else attend_to_all_references
        options: Options = {ATTENTION_OVERRIDE_KEY: run_differentiable_attention}
        if view_count > 1:
            options = AttentionInterceptor(options, "Training", partial(handler, views=view_count)).options
        canvas_size = {"height": canvases.shape[1], "width": canvases.shape[2]}
        labels = self.model.model.encode_adm(pooled_output=pooled, device=device, **canvas_size)
        output = self.unet(
            torch.cat([sampling.calculate_input(sigma, noisy), *concat_channels], 1).to(self.dtype),
            sampling.timestep(sigma).float(),
            context.to(self.dtype),
            None if labels is None else labels.to(device, self.dtype),
            transformer_options=options,
        )
        # `gain` is d(denoised)/d(output). Dividing by it gives the error in the model's prediction, epsilon or v.
        gain = sampling.calculate_denoised(sigma, torch.ones_like(noisy), torch.zeros_like(noisy))
        error = ((sampling.calculate_denoised(sigma, output.float(), noisy) - clean) / gain).square().mean(1)
        weight = functional.adaptive_max_pool2d(masks, error.shape[1:]).clamp(min=UNMASKED_LOSS_WEIGHT).to(device)
        return ((weight * error).sum((1, 2)) / weight.sum((1, 2))).sum() / view_count

    def encode_canvases(self, canvases: torch.Tensor, masks: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return (clean latents, an inpainting model's extra input channels), in the model's space and device."""
        base_model, device = self.model.model, self.model.load_device
        with torch.inference_mode():
            clean, concat_channels = base_model.process_latent_in(encode_images(self.vae, canvases)).to(device), []
            if base_model.concat_keys:
                conditioning = encode_inpainting(self.model, self.vae, canvases, masks, denoise=1).conditioning
                concat_channels.append(base_model.concat_cond(noise=clean, device=device, **conditioning))
        return clean.clone(), concat_channels

    def encode_prompts(
        self, view_count: int, pose_changes: torch.Tensor | None, rngs: Sequence[random.Random]
    ) -> list[torch.Tensor]:
        """Return [context, pooled] with one batch entry per canvas. Dropout selects the empty prompt per example."""
        dropped = torch.tensor([self.has_prompt_dropout and rng.random() < PROMPT_DROPOUT_PROBABILITY for rng in rngs])
        dropped = dropped.repeat_interleave(view_count)
        learned_prompt = self.prompt(self.encoders, view_count, pose_changes)
        return [
            torch.cat([learned, empty])[torch.where(dropped, len(learned), torch.arange(len(dropped)) % len(learned))]
            for learned, empty in zip(learned_prompt, self.encoders.empty_prompt, strict=True)
        ]


def run_differentiable_attention(_: object, *args: object, **kwargs: object) -> torch.Tensor:
    """Use PyTorch's attention, because some of ComfyUI's backends, such as SageAttention, have no backward pass."""
    return attention_pytorch(*args, **kwargs)


def sample_noise_times(rng: random.Random, view_count: int, has_poses: bool) -> list[float]:
    """Return one diffusion time in [0, 1) per view, where 0 is pure noise.

    With `has_poses`, times are biased toward 0, because the pose determines the layout, which forms at high noise.
    They are then also independent, so that a finished view can be context at any step of a later view.
    """
    return [rng.random() ** 2 for _ in range(view_count)] if has_poses else [rng.random()] * view_count
