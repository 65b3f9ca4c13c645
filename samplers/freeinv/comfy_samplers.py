"""Inversion and denoising as SAMPLER objects, for SamplerCustomAdvanced and any guider."""

from dataclasses import dataclass

import comfy.samplers
import torch

from ...families.conditioning import Options
from ...families.schedule import check_sigma_grid, is_flow_model
from ...families.support import check_invertible
from ...imaging.core.validation import validate_finite
from ..seeded import ProgressCallback
from .solver import SolverOptions, denoise_latent, invert_latent
from .velocity_model import VelocityModel

# ComfyUI stores a flow model's noisy latent divided by 1 - sigma, so sigma must stay below 1.
MAX_FLOW_SIGMA = 0.999


@dataclass(eq=False)
class FreeInvSampler(comfy.samplers.Sampler):
    """Inverts or denoises. It scales the noisy latent as stock samplers do, so they can continue from its output."""

    solver_options: SolverOptions
    sigmas: torch.Tensor
    is_inverting: bool

    def sample(
        self,
        guider: comfy.samplers.CFGGuider,
        sigmas: torch.Tensor,
        extra_args: Options,
        callback: ProgressCallback | None,
        noise: torch.Tensor,
        latent: torch.Tensor,
        noise_mask: torch.Tensor | None,
        *_: object,
    ) -> torch.Tensor:
        check_invertible(guider.model_patcher, len(latent))
        check_sigma_grid(guider.model_patcher, sigmas)
        self.validate_inputs(sigmas, noise, latent, noise_mask)
        model_sampling = guider.inner_model.model_sampling
        velocity_model = VelocityModel(guider, extra_args, callback, len(latent))
        max_sigma = MAX_FLOW_SIGMA if is_flow_model(guider.model_patcher) else torch.inf
        ascending_sigmas = self.sigmas.clamp(max=max_sigma).unique()
        start_sigma, end_sigma = ascending_sigmas[0], ascending_sigmas[-1]
        if not self.is_inverting:
            start_sigma, end_sigma = end_sigma, start_sigma
        x = model_sampling.noise_scaling(start_sigma, noise.cpu().clone(), latent.cpu()).float()
        solve = invert_latent if self.is_inverting else denoise_latent
        result = solve(velocity_model, self.solver_options, x, ascending_sigmas.tolist())
        return model_sampling.inverse_noise_scaling(end_sigma, result)

    def validate_inputs(
        self, sigmas: torch.Tensor, noise: torch.Tensor, latent: torch.Tensor, noise_mask: torch.Tensor | None
    ) -> None:
        if not sigmas.cpu().equal(self.sigmas):
            raise ValueError(
                "`sigmas` differs from that of FreeInv Samplers, but inversion and denoising need the same schedule. "
                "Connect the `sigmas` output of FreeInv Samplers to both."
            )
        if noise.any():
            raise ValueError(
                "`noise` is nonzero, which would corrupt the inversion. Connect Disable Noise to the sampler's `noise`."
            )
        if noise_mask is not None:
            raise ValueError(
                "`latent_image` has a noise mask, which needs the source trajectory that FreeInv Invert records. "
                "Use FreeInv Invert and FreeInv KSampler, or remove the mask from the latent."
            )
        validate_finite(latent, "latent_image")
