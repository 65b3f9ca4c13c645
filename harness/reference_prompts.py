"""Reference latents on a prompt, under the keys that each model's own conditioning node writes."""

from collections.abc import Sequence

import torch
from comfy.model_patcher import ModelPatcher
from node_helpers import conditioning_set_values

from ..families.conditioning import H3_REFERENCES_KEY, REFERENCE_LATENTS_KEY, Conditioning
from ..families.family import H3_IMAGE, QWEN21, detect_family


def attach_references(model: ModelPatcher, prompt: Conditioning, latents: Sequence[torch.Tensor]) -> Conditioning:
    """Return `prompt` with `latents`. On Qwen Image 2.1, reference i follows text token 2 * i."""
    family = detect_family(model.model.diffusion_model)
    if not latents:
        return prompt
    if family is H3_IMAGE:  # its node gives a reference whole tokens
        latents = [latent[..., : latent.shape[-2] // 2 * 2, : latent.shape[-1] // 2 * 2] for latent in latents]
        references = [
            {"kind": "image", "latent": latent, "latent_h": latent.shape[-2], "latent_w": latent.shape[-1]}
            for latent in latents
        ]
        return conditioning_set_values(prompt, {H3_REFERENCES_KEY: references})
    slots = {"image_slots": list(range(1, 2 * len(latents), 2))} if family is QWEN21 else {}
    return conditioning_set_values(prompt, {REFERENCE_LATENTS_KEY: list(latents)} | slots)
