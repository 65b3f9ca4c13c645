"""Stage 1: train the VAE on crops of scenes and of scikit-image's images. The motorcycle pair is held out."""

import random

import skimage.data
import torch
from comfy.latent_formats import SD15
from comfy.ldm.models.autoencoder import AutoencoderKL
from torch.nn import functional

from ..examples import make_canvas_example
from ..networks import build_autoencoder
from .optimization import initialize_weights, optimize_parameters

SAMPLE_IMAGE_NAMES = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "camera", "brick", "coins")
LATENT_STD = 0.5  # low, so that the signal-to-noise ratio at SD's last timestep is small


def to_network_input(images: torch.Tensor) -> torch.Tensor:
    return images.movedim(-1, -3) * 2 - 1


def fill_mask_with_gray(image: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.lerp(image, torch.tensor(0.5), mask[..., None])


def load_sample_images() -> list[torch.Tensor]:
    images = []
    for name in SAMPLE_IMAGE_NAMES:
        image = to_network_input(torch.from_numpy(getattr(skimage.data, name)()).div(255).unsqueeze(-1).flatten(2))
        for scale in (1, 0.6, 0.35):
            images.append(functional.interpolate(image[None], scale_factor=scale, mode="area")[0].expand(3, -1, -1))
    return images


def sample_crop(rng: random.Random, image: torch.Tensor, size: int) -> torch.Tensor:
    top, left = (rng.randint(0, side_length - size) for side_length in image.shape[1:])
    return image[:, top : top + size, left : left + size]


def train_autoencoder(steps: int = 2500) -> AutoencoderKL:
    rng = random.Random(0)
    network, sample_images = initialize_weights(build_autoencoder()), load_sample_images()
    examples = [make_canvas_example(seed) for seed in range(1500)]
    scenes = [
        to_network_input(fill_mask_with_gray(image, mask) if example_index % 4 == 0 else image)
        for example_index, (image, mask, *_) in enumerate(examples)
    ]

    def compute_loss(step: int) -> torch.Tensor:
        # Varying the size keeps the normalization layers from overfitting to one ratio of border to interior.
        size, batch_size = rng.choice(((48, 20), (64, 12), (96, 6)))
        batch = torch.stack(
            [
                sample_crop(rng, rng.choice(scenes), size)
                if index % 3
                else sample_crop(rng, rng.choice(sample_images), size)[rng.sample(range(3), 3)] * rng.choice((1, 1, -1))
                for index in range(batch_size)
            ]
        )
        latent = network.encode(batch).float()
        error = network.decode(latent + 0.04 * torch.randn_like(latent)).float() - batch
        return error.abs().mean() + 4 * error.square().mean() + 2e-3 * latent.square().mean()

    optimize_parameters(network.parameters(), compute_loss, steps, learning_rate=3e-3)
    standardize_latents(network, torch.stack(scenes[:256]))
    return network


@torch.no_grad()
def standardize_latents(network: AutoencoderKL, images: torch.Tensor) -> None:
    """Fold a shift and a scale into the 1x1 convolutions, so that the latents match SD's latent format."""
    std, mean = torch.std_mean(torch.cat([network.encode(batch) for batch in images.split(32)]), (0, 2, 3))
    gain = LATENT_STD / SD15().scale_factor / std
    network.quant_conv.weight[:4] *= gain[:, None, None, None]
    network.quant_conv.bias[:4] = (network.quant_conv.bias[:4] - mean) * gain
    network.post_quant_conv.bias += network.post_quant_conv.weight[:, :, 0, 0] @ mean
    network.post_quant_conv.weight /= gain[None, :, None, None]
