"""A linear denoiser of negligible cost, for testing solvers on latents of any shape."""

from typing import Any

import torch

from .cifar import build_noise_schedule, wrap_noise_predictor


class GaussianDenoiser(torch.nn.Module):
    """The optimal noise predictor for independent Gaussian latent pixels.

    The variance increases from left to right, so the predictor is not rotation-equivariant.
    """

    def __init__(self) -> None:
        super().__init__()
        self.table = build_noise_schedule()

    def forward(self, x: torch.Tensor, timesteps: torch.Tensor) -> tuple[torch.Tensor]:
        sigma = self.table.sigma(timesteps).view(-1, *[1] * (x.ndim - 1))
        variance = torch.linspace(0.5, 1.5, x.shape[-1], device=x.device)
        return (x * (1 + sigma**2).sqrt() * sigma / (variance + sigma**2),)


def build_gaussian_model(prediction_type: str) -> Any:
    return wrap_noise_predictor(prediction_type, GaussianDenoiser())
