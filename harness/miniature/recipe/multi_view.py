"""Stage 5: fine-tune a copy of the U-Net on one to four references, with Easel's cross-view attention."""

import copy
import functools
import random

import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

from ....attention.cross_view import attend_to_all_references
from ....attention.intercept import AttentionInterceptor
from ..examples import Example, make_multi_view_example
from .denoiser import TRANSFORMER_OPTIONS, add_noise, compute_velocity_loss
from .latent_dataset import encode_examples
from .optimization import optimize_parameters
from .text import TextEncoder

MAX_VIEW_COUNT = 4
TOKENS_PER_VIEW = 2
SCENES_PER_BATCH = {1: 12, 2: 6, 3: 4, 4: 3}


def encode_scenes(autoencoder: AutoencoderKL, scene_count: int) -> dict[str, torch.Tensor]:
    get_scene = functools.lru_cache(1)(make_multi_view_example)

    def make_canvas(index: int) -> Example:
        target, mask, references = get_scene(index // MAX_VIEW_COUNT)
        return torch.cat([references[index % MAX_VIEW_COUNT], target], 1), torch.cat([0 * mask, mask], 1), "", True

    dataset = encode_examples(autoencoder, make_canvas, scene_count * MAX_VIEW_COUNT)
    return {
        "latents": dataset["latents"].unflatten(0, (scene_count, MAX_VIEW_COUNT)),
        "conditions": dataset["conditions"].unflatten(0, (scene_count, MAX_VIEW_COUNT)),
    }


def train_multi_view(
    unet: UNetModel, text_encoder: TextEncoder, dataset: dict[str, torch.Tensor], steps: int
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Return (U-Net weights, per-view token embeddings). The text encoder and the task tokens are frozen."""
    rng = random.Random(0)
    unet, text_encoder = copy.deepcopy(unet).requires_grad_(True), text_encoder.requires_grad_(False)
    view_embeddings = torch.nn.Parameter(
        0.1 * torch.randn(MAX_VIEW_COUNT, TOKENS_PER_VIEW, text_encoder.task_rows.shape[1])
    )

    def compute_loss(step: int) -> torch.Tensor:
        view_count = (2, 4, 1, 4, 2, 3)[step % 6]
        scene_indices, view_indices = (
            torch.randint(len(dataset["latents"]), (SCENES_PER_BATCH[view_count], 1)),
            torch.randperm(MAX_VIEW_COUNT)[:view_count],
        )
        latents, conditions = (
            dataset["latents"][scene_indices, view_indices].float(),
            dataset["conditions"][scene_indices, view_indices].float(),
        )
        noisy, timesteps, velocity = add_noise(latents)
        for tensor in (noisy, velocity):  # all canvases of a scene share one noisy target
            tensor[..., 16:] = tensor[:, :1, ..., 16:].clone()
        view_prompts, empty_prompts = (
            text_encoder.encode_view_prompts(view_embeddings[:view_count]),
            text_encoder([""]).expand(view_count, -1, -1),
        )
        prompts = torch.cat([view_prompts if rng.random() < 0.85 else empty_prompts for _ in scene_indices])
        handler = functools.partial(attend_to_all_references, views=view_count)
        options = AttentionInterceptor(TRANSFORMER_OPTIONS, "Training", handler).options
        inputs = torch.cat([noisy, conditions], 2).flatten(0, 1)
        predicted = unet(inputs, timesteps.repeat_interleave(view_count), prompts, transformer_options=options)
        return compute_velocity_loss(predicted, velocity.flatten(0, 1), conditions.flatten(0, 1))

    optimize_parameters([*unet.parameters(), view_embeddings], compute_loss, steps, learning_rate=1e-3)
    return unet.state_dict(), view_embeddings.detach()


def quantize_weight_delta(
    base_weights: dict[str, torch.Tensor], tuned_weights: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Quantize `tuned_weights` - `base_weights` to int8 with a step per tensor, which halves the stored size."""
    delta = {}
    for name, value in tuned_weights.items():
        step = (value - base_weights[name].half()).abs().max().clamp(min=1e-12) / 127
        delta[name], delta[f"{name}.step"] = ((value - base_weights[name].half()) / step).round().to(torch.int8), step
    return delta
