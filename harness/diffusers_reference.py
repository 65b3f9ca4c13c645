"""LeftRefill reimplemented on diffusers and transformers. It shares only weights and noise with ComfyUI."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.diffusers_convert
import comfy.utils
import diffusers
import torch
import transformers

from .calls import Checkpoint
from .random_models import SD2, build_random_clip, build_random_model, build_random_vae, randomize_weights

START_TOKEN_ID, END_TOKEN_ID, VOCABULARY_SIZE = 49406, 49407, 49408
NARROW_CHANNELS = 64


def build_sd2_unet(channels: int) -> Any:
    widths = [channels * factor for factor in (1, 2, 4, 4)]
    return diffusers.UNet2DConditionModel(
        sample_size=64,
        in_channels=9,
        block_out_channels=widths,
        attention_head_dim=[width // 64 for width in widths],
        cross_attention_dim=1024,
        use_linear_projection=True,
    ).eval()


def build_sd_vae(widths: list[int], layer_count: int) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=widths, layers_per_block=layer_count).eval()


def build_sd2_text_encoder(layer_count: int, intermediate_size: int) -> Any:
    sizes = {
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_hidden_layers": layer_count,
        "intermediate_size": intermediate_size,
    }
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, hidden_act="gelu")).eval()


def build_ddim_scheduler() -> Any:
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    return diffusers.DDIMScheduler(**betas, clip_sample=False, set_alpha_to_one=False, steps_offset=1)


@dataclass(frozen=True)
class DiffusersReference:
    unet: Any
    vae: Any
    text_encoder: Any

    def encode_prompt(self, token_embeddings: torch.Tensor, pad_token_id: int) -> Any:
        """Encode `token_embeddings` [N, 1024] as additional vocabulary entries, as the authors' code does."""
        embedding_layer = self.text_encoder.get_input_embeddings()
        self.text_encoder.set_input_embeddings(
            torch.nn.Embedding.from_pretrained(torch.cat([embedding_layer.weight, token_embeddings]))
        )
        token_ids = [START_TOKEN_ID, *range(VOCABULARY_SIZE, VOCABULARY_SIZE + len(token_embeddings)), END_TOKEN_ID]
        hidden_states = self.text_encoder(
            torch.tensor([token_ids + [pad_token_id] * (77 - len(token_ids))]), output_hidden_states=True
        ).hidden_states
        self.text_encoder.set_input_embeddings(embedding_layer)
        return self.text_encoder.final_layer_norm(hidden_states[-2])

    @torch.inference_mode()
    def sample_leftrefill(
        self,
        canvas: torch.Tensor,
        mask: torch.Tensor,
        token_embeddings: torch.Tensor,
        initial_latent: torch.Tensor,
        sample_noise: Callable[[], torch.Tensor],
        steps: int = 50,
        eta: float = 1.0,
        pad: int = 0,
        mask_corner: int = 0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Sample with DDIM at CFG 2.5, and return (last x0 prediction, final state), both in the VAE's scale.

        The authors decode the final state. `pad` is the padding token id, and `mask_corner` is the pixel offset at
        which `mask` is subsampled in each 8x8 block.
        """
        scale, scheduler = self.vae.config.scaling_factor, build_ddim_scheduler()
        prompts = torch.cat([self.encode_prompt(token_embeddings[:0], pad), self.encode_prompt(token_embeddings, pad)])
        masked_latent = (
            self.vae.encode((canvas.movedim(-1, 1) * 2 - 1) * (1 - mask[:, None])).latent_dist.mode() * scale
        )
        inpainting_channels = torch.cat([mask[:, None, mask_corner::8, mask_corner::8], masked_latent], 1)
        scheduler.set_timesteps(steps)
        x = initial_latent
        for timestep in scheduler.timesteps:
            unconditional, conditional = self.unet(
                torch.cat([x, inpainting_channels], 1).repeat(2, 1, 1, 1), timestep, prompts
            ).sample.chunk(2)
            step = scheduler.step(
                unconditional + 2.5 * (conditional - unconditional), timestep, x, eta=eta, variance_noise=sample_noise()
            )
            x = step.prev_sample
        return step.pred_original_sample / scale, x / scale


def build_narrow_model_pair() -> tuple[Checkpoint, DiffusersReference]:
    """Return SD2 inpainting at a fifth of its width, with identical random weights in ComfyUI and diffusers."""
    model, clip = build_random_model("sd2", narrow=False, model_channels=NARROW_CHANNELS), build_random_clip("sd2")
    reference = DiffusersReference(
        build_sd2_unet(NARROW_CHANNELS), build_sd_vae([32] * 4, 1), build_sd2_text_encoder(3, 64)
    )

    weights, names = model.model.diffusion_model.state_dict(), comfy.utils.unet_to_diffusers(SD2)
    reference.unet.load_state_dict({name: weights[names[name]] for name in reference.unet.state_dict()})
    reference.text_encoder.load_state_dict(clip.cond_stage_model.clip_h.transformer.text_model.state_dict())
    vae = build_random_vae("sd2")
    randomize_weights(reference.vae)
    vae.first_stage_model.load_state_dict(comfy.diffusers_convert.convert_vae_state_dict(reference.vae.state_dict()))
    return Checkpoint(model, clip, vae), reference
