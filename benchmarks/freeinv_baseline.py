"""The FreeInv authors' editing pipeline on a ComfyUI U-Net, called directly, without Easel's solvers or editors.

It is their Plug-and-Play configuration: 50-step DDIM inversions with and without random rotations, then 50 steps on a
batch of (source, unconditional, conditional) at CFG 7.5.
"""

import random
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules.attention import SpatialTransformer, optimized_attention

STEP_COUNT, CFG, FEATURE_INJECTION_STEPS, ATTENTION_INJECTION_STEPS = 50, 7.5, 40, 25


@dataclass(frozen=True)
class FreeInvBaseline:
    job: dict[str, Any]

    @property
    def model(self) -> Any:
        return self.job["model"].model

    @property
    def sigmas(self) -> list[float]:
        return [0.0, *self.model.model_sampling.sigmas[1 :: 1000 // STEP_COUNT].tolist()]

    def predict_noise(self, x: torch.Tensor, sigma: float, prompt_names: list[str], **options: Any) -> Any:
        """Return epsilon for `x`, which is split evenly among the `job` conditionings in `prompt_names`."""
        batch_size = len(x) // len(prompt_names)
        context = torch.cat([self.job[name][0][0].expand(batch_size, -1, -1) for name in prompt_names]).to(x.device)
        concat_condition = self.model.concat_cond(noise=x, latent_image=x, device=x.device)
        return (
            x - self.model.apply_model(x, x.new_full((len(x),), sigma), concat_condition, context, None, options)
        ) / sigma

    def compute_trajectory(self, max_quarter_turns: int) -> list[torch.Tensor]:
        """Return the DDIM inversion's latents, rotating each network input by 0 to `max_quarter_turns` times 90°."""
        comfy.model_management.load_models_gpu([self.job["model"]])
        trajectory = [self.model.process_latent_in(self.job["latent"]["samples"]).to(self.job["model"].load_device)]
        rng = random.Random(0)
        for low_sigma, high_sigma in pairwise(self.sigmas):
            quarter_turns = rng.randint(0, max_quarter_turns)
            model_input = (
                trajectory[-1].rot90(quarter_turns, (2, 3)) * ((1 + high_sigma**2) / (1 + low_sigma**2)) ** 0.5
            )
            trajectory.append(
                trajectory[-1]
                + (high_sigma - low_sigma)
                * self.predict_noise(model_input, high_sigma, ["source"]).rot90(-quarter_turns, (2, 3))
            )
        return trajectory

    def invert_latent(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the unrotated inversion's final latent, and the rotated inversion's trajectory."""
        return self.compute_trajectory(0)[-1], self.compute_trajectory(3)

    def edit_latent(self, x: torch.Tensor, source_trajectory: list[torch.Tensor]) -> Any:
        comfy.model_management.load_models_gpu([self.job["model"]])
        decoder = self.model.diffusion_model.output_blocks
        attention_block_indices = [
            index
            for index, block in enumerate(decoder)
            if any(isinstance(layer, SpatialTransformer) for layer in block)
        ]
        attention_patches = {
            "attn1": {("output", index): inject_source_attention for index in attention_block_indices[1:]}
        }
        hook = decoder[attention_block_indices[1]][0].out_layers.register_forward_hook(
            lambda _, __, output: broadcast_source_features(output)
        )
        try:
            for step, (high_sigma, low_sigma) in enumerate(pairwise(self.sigmas[::-1])):
                if step == FEATURE_INJECTION_STEPS:
                    hook.remove()
                batch = torch.cat([source_trajectory[-1 - step], x, x])
                patches = attention_patches if step < ATTENTION_INJECTION_STEPS else {}
                noise = self.predict_noise(
                    batch, high_sigma, ["negative", "negative", "positive"], patches_replace=patches
                )
                x = x + (low_sigma - high_sigma) * torch.lerp(noise.chunk(3)[1], noise.chunk(3)[2], CFG)
        finally:
            hook.remove()
        return self.model.process_latent_out(x).cpu()


def broadcast_source_features(batch: torch.Tensor) -> torch.Tensor:
    """Repeat the first (source) third of `batch` over all three thirds."""
    return torch.cat([batch.chunk(3)[0]] * 3)


def inject_source_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
) -> Any:
    return optimized_attention(
        broadcast_source_features(query), broadcast_source_features(key), value, options["n_heads"]
    )
