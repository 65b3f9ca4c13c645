"""Train the miniature transformers, which have no mask input and read references only through attention."""

import random
from typing import Any, TypedDict
from unittest.mock import patch

import comfy.model_management
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ops import disable_weight_init
from torch.nn.functional import mse_loss, pixel_unshuffle

from ....attention.override import ATTENTION_OVERRIDE_KEY
from ..causal_transformer import CAUSAL_TRANSFORMER_CONFIG, ROPE_THETA
from ..render import render_scene
from ..scenes import sample_camera, sample_nearby_camera, sample_scene
from ..transformer import LATENT_GAIN, TRANSFORMER_CONFIG, encode_one_hot
from .latent_dataset import encode_images
from .optimization import initialize_weights, optimize_parameters

BATCH_SIZE, VIEW_COUNT = 24, 3
REFERENCE_COUNTS = (1, 1, 1, 1, 0, 1, 1, 1, 1, 2, 1, 1, 1, 1, 0, 1, 1, 1, 1, 4)


class MultiViewDataset(TypedDict):
    latents: torch.Tensor  # [scene, view, channel, height, width]; all cameras are near that of view 0
    prompts: torch.Tensor


def encode_views(autoencoder: AutoencoderKL, seeds: range) -> MultiViewDataset:
    latents, prompts = [], []
    for seed in seeds:
        rng = random.Random(f"transformer {seed}")
        scene, camera = sample_scene(rng), sample_camera(rng)
        cameras = [camera, *(sample_nearby_camera(rng, camera) for _ in range(VIEW_COUNT - 1))]
        images = torch.stack([render_scene(scene, view)[0] for view in cameras])
        latents.append(pixel_unshuffle(LATENT_GAIN * encode_images(autoencoder, images), 2).half())
        prompts.append(encode_one_hot(scene.caption))
    return {"latents": torch.stack(latents), "prompts": torch.stack(prompts)}


def compute_unfused_attention(
    backend: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: object, **kwargs: object
) -> torch.Tensor:
    """Compute attention explicitly: on a CPU at these sizes, its backward pass is faster than SDPA's."""
    return ((query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value).transpose(1, 2).flatten(2)


def build_transformer() -> Flux:
    network = initialize_weights(Flux(**TRANSFORMER_CONFIG, operations=disable_weight_init))
    for name, parameter in network.named_parameters():
        if parameter.ndim == 1:
            torch.nn.init.ones_(parameter)
        elif name.startswith("final_layer"):
            torch.nn.init.zeros_(parameter)
    for layer in network.modules():
        if isinstance(layer, torch.nn.LayerNorm):  # the blocks add to its input in place, which autograd rejects
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(),))
    return network


def build_causal_transformer() -> torch.nn.Module:
    from comfy.ldm.qwen_image21.model import QwenImage21Transformer2DModel  # deferred, since it needs ComfyUI 0.37

    network = QwenImage21Transformer2DModel(**CAUSAL_TRANSFORMER_CONFIG, operations=disable_weight_init)
    network.pe_embedder.theta = ROPE_THETA
    for name, parameter in initialize_weights(network).named_parameters():
        if name.startswith(("proj_out", "txt_in.text_norm")):  # the latter stores its scale minus 1
            torch.nn.init.zeros_(parameter)
        elif parameter.ndim == 1:
            torch.nn.init.ones_(parameter)
    return network


def predict_velocity(
    network: torch.nn.Module,
    latent: torch.Tensor,
    sigma: torch.Tensor,
    prompts: torch.Tensor,
    references: list[torch.Tensor],
) -> torch.Tensor:
    """Run either transformer. The causal one has its references before the prompt, as its text encoder places them."""
    if hasattr(network, "double_blocks"):
        options = {ATTENTION_OVERRIDE_KEY: compute_unfused_attention}
        return network(latent, sigma, prompts, ref_latents=references, transformer_options=options)
    with patch.object(comfy.model_management, "in_training", True):  # selects the differentiable kernels
        return network(latent, sigma, prompts, references, [0] * len(references), {})


def compute_flow_matching_loss(
    network: torch.nn.Module, target: torch.Tensor, references: list[torch.Tensor], prompts: torch.Tensor
) -> torch.Tensor:
    """Return the velocity MSE at stratified logit-normal noise levels, biased high as in Flux.2's schedule."""
    quantiles = (torch.arange(len(target)) + torch.rand(len(target))) / len(target)
    sigma, noise = torch.sigmoid(0.9 + 0.8 * quantiles.logit(1e-4)), torch.randn_like(target)
    velocity = predict_velocity(network, target.lerp(noise, sigma.view(-1, 1, 1, 1)), sigma, prompts, references)
    return mse_loss(velocity.float(), noise - target)


@torch.no_grad()
def report_reference_gain(network: torch.nn.Module, dataset: MultiViewDataset) -> str:
    """Report the error of the first prediction, and its gain in dB over a mismatched reference."""
    target, reference = dataset["latents"].float()[:, :2].unbind(1)
    noise, errors = torch.randn(target.shape, generator=torch.Generator(target.device).manual_seed(0)), []
    for shift in (0, 1):
        prompts, references = 0 * dataset["prompts"], [reference.roll(shift, 0)]
        velocity = predict_velocity(network, noise, torch.ones(len(noise)), prompts, references)
        errors.append(mse_loss(noise - velocity, target))
    return f"held-out error {errors[0]:.4f}, reference gain {10 * (errors[1] / errors[0]).log10():.2f} dB"


def train_transformer(
    network: torch.nn.Module, dataset: MultiViewDataset, validation_set: MultiViewDataset, steps: int
) -> dict[str, torch.Tensor]:
    rng = random.Random(0)
    # Only for the most frequent shape: compiling takes minutes.
    compiled: Any = torch.compile(network, dynamic=False) if isinstance(network, Flux) else network

    def compute_loss(step: int) -> torch.Tensor:
        reference_count = REFERENCE_COUNTS[step % len(REFERENCE_COUNTS)]
        scene_indices, target_view = (
            torch.randint(len(dataset["latents"]), (BATCH_SIZE // max(reference_count, 1),)),
            rng.randrange(VIEW_COUNT),
        )
        reference_views = (
            [0] if target_view and reference_count == 1 else [view for view in range(VIEW_COUNT) if view != target_view]
        )
        target, *references = (
            dataset["latents"][scene_indices, view].float()
            for view in (target_view, *rng.choices(reference_views, k=reference_count))
        )
        prompts = dataset["prompts"][scene_indices] * (torch.rand(len(scene_indices), 1, 1) < 0.4)
        return compute_flow_matching_loss(compiled if reference_count == 1 else network, target, references, prompts)

    optimize_parameters(
        network.parameters(), compute_loss, steps, 3e-3, lambda: report_reference_gain(network, validation_set)
    )
    return network.state_dict()
