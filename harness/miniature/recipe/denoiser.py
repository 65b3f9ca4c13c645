"""Stage 3: train the U-Net, its text encoder and its task tokens jointly."""

import random

import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.model_sampling import ModelSamplingDiscrete

from ..networks import UNET_CONFIG
from .latent_dataset import LatentDataset
from .optimization import initialize_weights, optimize_parameters
from .text import TASK_PLACEHOLDER, TextEncoder

SIGMAS = ModelSamplingDiscrete().sigmas
BATCH_SIZE = 16


def compute_unfused_attention(
    backend: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    heads: int,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    """Compute attention explicitly: on a CPU at these sizes, its backward pass is several times faster than SDPA's."""
    query, key, value = (tokens.unflatten(-1, (heads, -1)).transpose(1, 2) for tokens in (query, key, value))
    return ((query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value).transpose(1, 2).flatten(2)


TRANSFORMER_OPTIONS = {"optimized_attention_override": compute_unfused_attention}


def sample_prompt(rng: random.Random, caption: str, is_same_scene: bool) -> str:
    if is_same_scene:
        return rng.choices((TASK_PLACEHOLDER, f"{TASK_PLACEHOLDER}{caption}", caption, ""), (72, 4, 12, 12))[0]
    return caption if rng.random() < 0.85 else ""


def add_noise(latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (noisy latents, timesteps, target velocity).

    Timesteps are stratified and biased toward high noise, where an image's layout is determined.
    """
    timesteps = ((torch.arange(len(latents)) + torch.rand(len(latents))) / len(latents)).pow(0.6).mul(999.9).long()
    sigma = SIGMAS[timesteps].view(-1, *[1] * (latents.ndim - 1))
    noise, scale = torch.randn_like(latents), (1 + sigma**2).rsqrt()
    return scale * (latents + sigma * noise), timesteps.float(), scale * (noise - sigma * latents)


def compute_velocity_loss(predicted: torch.Tensor, velocity: torch.Tensor, conditions: torch.Tensor) -> torch.Tensor:
    weight = 0.2 + conditions[:, :1]
    return (weight * (predicted.float() - velocity).square()).mean() / weight.mean()


def sample_batch(
    rng: random.Random, dataset: LatentDataset, batch_size: int
) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    indices = [rng.randrange(len(dataset["latents"])) for _ in range(batch_size)]
    prompts = [sample_prompt(rng, dataset["captions"][index], dataset["related"][index]) for index in indices]
    return dataset["latents"][indices].float(), dataset["conditions"][indices].float(), prompts


@torch.no_grad()
def report_reference_gain(unet: UNetModel, text_encoder: TextEncoder, dataset: LatentDataset) -> str:
    """Report the masked error of the first prediction, and its gain in dB over a mismatched reference panel."""
    latents, conditions = dataset["latents"].float(), dataset["conditions"].float()
    errors = []
    for shift in (0, 1):
        shifted_conditions = torch.cat([conditions[..., :16].roll(shift, 0), conditions[..., 16:]], -1)
        noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0))
        prediction = -unet(
            torch.cat([noise, shifted_conditions], 1),
            torch.full((len(noise),), 999.0),
            text_encoder([TASK_PLACEHOLDER] * len(noise)),
        )
        errors.append(((prediction - latents).square() * conditions[:, :1]).mean())
    return f"held-out error {errors[0]:.4f}, reference gain {10 * (errors[1] / errors[0]).log10():.2f} dB"


def train_denoiser(
    canvases: LatentDataset, singles: LatentDataset, validation_set: LatentDataset, steps: int
) -> tuple[UNetModel, TextEncoder]:
    rng = random.Random(0)
    unet, text_encoder = initialize_weights(UNetModel(**UNET_CONFIG)), TextEncoder()
    for name, parameter in unet.named_parameters():
        if "out_layers.3" in name or "proj_out" in name or name.startswith("out.2"):
            torch.nn.init.zeros_(parameter)

    def compute_loss(step: int) -> torch.Tensor:
        latents, conditions, prompts = sample_batch(
            rng, *((singles, 2 * BATCH_SIZE) if step % 4 == 3 else (canvases, BATCH_SIZE))
        )
        noisy, timesteps, velocity = add_noise(latents)
        predicted = unet(
            torch.cat([noisy, conditions], 1),
            timesteps,
            text_encoder(prompts),
            transformer_options=dict(TRANSFORMER_OPTIONS),
        )
        return compute_velocity_loss(predicted, velocity, conditions)

    optimize_parameters(
        [*unet.parameters(), *text_encoder.parameters()],
        compute_loss,
        steps,
        2e-3,
        lambda: report_reference_gain(unet, text_encoder, validation_set),
    )
    return unet, text_encoder
