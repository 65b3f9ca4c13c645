"""An outpainting problem encoded for a checkpoint, and its sampling between any two sigmas."""

import math
from dataclasses import dataclass

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch.nn import functional

from ...families.conditioning import Conditioning, Latent
from ...families.inpainting import InpaintingInputs, encode_inpainting
from ...imaging.core.geometry import Size
from ..seeded import ProgressCallback, SeededNoise, sample_latent

HIGH_FREQUENCY_STD = 0.8  # standard deviation of a unit-variance latent minus its composition
MAX_EXTRA_NOISE_FRACTION = 0.1  # of the noise-to-signal ratio; more would leave residual noise when few steps remain


@dataclass(frozen=True, eq=False)
class Outpainting:
    model: ModelPatcher
    prompts: tuple[Conditioning, Conditioning]
    inpainting: InpaintingInputs
    subject_alpha: torch.Tensor  # [B, 1, H, W]: the fraction of each latent pixel that the subject covers

    @classmethod
    def from_canvas(
        cls,
        model: ModelPatcher,
        vae: VAE,
        prompts: tuple[Conditioning, Conditioning],
        canvas: torch.Tensor,
        mask: torch.Tensor,
    ) -> "Outpainting":
        inpainting = encode_inpainting(model, vae, canvas, mask, 1.0)
        subject_alpha = functional.adaptive_avg_pool2d(
            1 - mask[:, None], Size(*inpainting.latent["samples"].shape[-2:])
        )
        return cls(model, prompts, inpainting, subject_alpha)

    @property
    def inpainting_prompts(self) -> tuple[Conditioning, Conditioning]:
        return self.inpainting.apply_to_prompts(*self.prompts)

    @property
    def subject_latent(self) -> torch.Tensor:
        latent = self.inpainting.conditioning.get("concat_latent_image", self.inpainting.latent["samples"])
        return self.to_model_space(latent)

    def to_model_space(self, latent: torch.Tensor) -> torch.Tensor:
        """Convert a VAE `latent` to [B, C, H, W] in the model's normalized space, which compositions use."""
        return torch.flatten(self.model.get_model_object("process_latent_in")(latent.to("cpu", torch.float32)), 1, -3)

    def to_vae_space(self, state: torch.Tensor) -> torch.Tensor:
        frame_dims = self.inpainting.latent["samples"].shape[2:-2]
        return self.model.get_model_object("process_latent_out")(torch.unflatten(state, 1, (-1, *frame_dims)))

    def build_latent(self, state: torch.Tensor) -> Latent:
        """Convert `state` to a LATENT. With a noise mask, restore the subject, which samplers copy from it."""
        latent, samples = self.inpainting.latent, self.to_vae_space(state)
        if "noise_mask" in latent:
            samples = torch.lerp(latent["samples"].cpu(), samples, latent["noise_mask"].cpu())
        return latent | {"samples": samples}

    def generate_noise(self, seed: int) -> torch.Tensor:
        """Return the initial noise. IPM and standard sampling share it, so interpolating them preserves variance."""
        return SeededNoise(seed).generate_noise(self.inpainting.latent).flatten(1, -3)

    def get_noise_to_signal_ratio(self, sigma: torch.Tensor) -> float:
        """Return `sigma` for a diffusion model, or `sigma` / (1 - `sigma`) for a flow model."""
        sampling = self.model.get_model_object("model_sampling")
        return float(sampling.inverse_noise_scaling(sigma, sampling.noise_scaling(sigma, torch.ones(()), 0)))

    def build_initial_state(self, composition: torch.Tensor, seed: int, sigma: torch.Tensor) -> torch.Tensor:
        """Composite the subject over `composition` plus noise for its missing high frequencies, to avoid blur."""
        noise_ratio = self.get_noise_to_signal_ratio(sigma)
        extra_noise_std = min(
            math.hypot(noise_ratio, HIGH_FREQUENCY_STD) - noise_ratio, MAX_EXTRA_NOISE_FRACTION * noise_ratio
        )
        return torch.lerp(
            composition + extra_noise_std * self.generate_noise(seed), self.subject_latent, self.subject_alpha
        )

    def sample_interval(
        self,
        latent: Latent,
        seed: int,
        sigmas: torch.Tensor,
        cfg: float,
        sampler_name: str = "euler",
        progress: ProgressCallback | None = None,
    ) -> torch.Tensor:
        """Sample along `sigmas`, and subtract the noise that the next sampler adds when it starts at `sigmas[-1]`."""
        result = sample_latent(self.model, self.inpainting_prompts, latent, sigmas, cfg, sampler_name, seed, progress)
        return self.to_model_space(result) - self.get_noise_to_signal_ratio(sigmas[-1]) * self.generate_noise(seed)
