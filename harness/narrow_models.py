"""Checkpoints of a narrow real network with random weights, for architectures that an older ComfyUI may lack."""

from typing import Any, NamedTuple

import comfy.supported_models

from .calls import Checkpoint
from .instruction_models import ThumbnailVAE, VisionTextEncoder
from .miniature.loading import build_model
from .random_models import NARROW_CONTEXT_DIM, randomize_weights

NARROW_ATTENTION = {"num_attention_heads": 2, "attention_head_dim": 32}


class NarrowModel(NamedTuple):
    class_name: str  # in comfy.supported_models
    config: dict[str, Any]
    context_dim: int = NARROW_CONTEXT_DIM
    pixels_per_latent: int = 16
    has_alpha: bool = False  # of the VAE

    @property
    def is_supported_by_host(self) -> bool:
        return hasattr(comfy.supported_models, self.class_name)

    def build_checkpoint(self, **config_overrides: Any) -> Checkpoint:
        """Return a checkpoint with stub encoders. `config_overrides` are network arguments."""
        config = self.config | config_overrides
        model_config = getattr(comfy.supported_models, self.class_name)(config)
        model_config.unet_config.update(config)  # some classes overwrite the sizes with their defaults
        model = build_model(model_config)
        randomize_weights(model.model.diffusion_model)
        latent_format = model.model.latent_format
        vae = ThumbnailVAE(
            self.pixels_per_latent, latent_format.latent_channels, latent_format.latent_dimensions, self.has_alpha
        )
        return Checkpoint(model, VisionTextEncoder(self.context_dim), vae, text="fill it", panel_size=64)
