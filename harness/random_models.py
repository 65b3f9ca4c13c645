"""Real architectures with random weights: narrow ones for tests, and full-size ones for time and memory benchmarks."""

from pathlib import Path
from typing import Any, NamedTuple

import comfy.ldm.models.autoencoder
import comfy.sd
import comfy.supported_models
import torch

from .miniature.loading import build_model
from .server import ROOT

UNET = {"image_size": 32, "out_channels": 4, "use_spatial_transformer": True, "legacy": False, "model_channels": 320}
SD1 = UNET | {
    "channel_mult": [1, 2, 4, 4],
    "num_res_blocks": [2, 2, 2, 2],
    "transformer_depth": [1] * 6 + [0] * 2,
    "transformer_depth_middle": 1,
    "transformer_depth_output": [1] * 9 + [0] * 3,
    "context_dim": 768,
}
SD2 = SD1 | {"context_dim": 1024, "use_linear_in_transformer": True}
SDXL = SD2 | {
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 2, 2, 10, 10],
    "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
    "context_dim": 2048,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
}
FLUX = {
    "image_model": "flux",
    "out_channels": 16,
    "patch_size": 2,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "mlp_ratio": 4.0,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "axes_dim": [16, 56, 56],
    "theta": 10_000,
    "qkv_bias": True,
    "guidance_embed": True,
    "txt_ids_dims": [],
}
KLEIN = FLUX | {  # the 4B model
    "image_model": "flux2",
    "out_channels": 128,
    "patch_size": 1,
    "vec_in_dim": None,
    "context_in_dim": 7680,
    "mlp_ratio": 3.0,
    "depth": 5,
    "depth_single_blocks": 20,
    "axes_dim": [32] * 4,
    "theta": 2000,
    "qkv_bias": False,
    "guidance_embed": False,
    "global_modulation": True,
    "mlp_silu_act": True,
    "ops_bias": False,
    "default_ref_method": "index",
    "ref_index_scale": 10.0,
    "txt_ids_dims": [3],
}
FLUX2 = KLEIN | {
    "context_in_dim": 15360,
    "hidden_size": 6144,
    "num_heads": 48,
    "depth": 8,
    "depth_single_blocks": 48,
    "guidance_embed": True,
}
QWEN = {"image_model": "qwen_image", "num_layers": 60}
Z_IMAGE = {
    "image_model": "lumina2",
    "dim": 3840,
    "cap_feat_dim": 2560,
    "n_layers": 30,
    "n_heads": 30,
    "qk_norm": True,
    "axes_dims": [32, 48, 48],
    "rope_theta": 256.0,
    "ffn_dim_multiplier": 8 / 3,
    "z_image_modulation": True,
    "time_scale": 1000.0,
    "pad_tokens_multiple": 32,
}
SD3 = {
    "input_size": None,
    "out_channels": 16,
    "depth": 24,
    "adm_in_channels": 2048,
    "num_patches": 192**2,
    "pos_embed_max_size": 192,
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 1536}},
}
NARROW_SD3 = {
    "depth": 2,
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 128}},
}
NARROW_UNET = {
    "model_channels": 64,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [1, 1],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [1, 1, 1, 1],
}
NARROW_FLUX = {"hidden_size": 64, "num_heads": 2, "axes_dim": [8, 12, 12], "depth": 1, "depth_single_blocks": 1}
NARROW_CONTEXT_DIM = 32  # of the narrow models whose text encoder is a language model
NARROW_FLUX2 = NARROW_FLUX | {"axes_dim": [8] * 4, "context_in_dim": NARROW_CONTEXT_DIM}
NARROW_QWEN = {
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "axes_dims_rope": (4, 6, 6),
    "joint_attention_dim": NARROW_CONTEXT_DIM,
}
# Z-Image's modulation has a fixed width of 256, which is therefore the minimum `dim`.
NARROW_Z_IMAGE = {"dim": 256, "n_heads": 2, "n_layers": 2, "n_refiner_layers": 1, "cap_feat_dim": NARROW_CONTEXT_DIM}


class ModelSpec(NamedTuple):
    config_class: Any  # in comfy.supported_models
    config: dict[str, Any]
    narrow_overrides: dict[str, Any]
    input_channels: tuple[int, int]  # (base model, inpainting model)


FAMILIES = {  # the models that also have a random CLIP and VAE
    "sd15": ModelSpec(comfy.supported_models.SD15, SD1, NARROW_UNET, (4, 9)),
    "sd2": ModelSpec(comfy.supported_models.SD20, SD2, NARROW_UNET, (4, 9)),
    "sdxl": ModelSpec(comfy.supported_models.SDXL, SDXL, NARROW_UNET, (4, 9)),
    "flux": ModelSpec(comfy.supported_models.Flux, FLUX, NARROW_FLUX, (16, 96)),
    "sd3": ModelSpec(comfy.supported_models.SD3, SD3, NARROW_SD3, (16, 16)),
}
MODEL_SPECS = FAMILIES | {
    "kontext": ModelSpec(comfy.supported_models.Flux, FLUX, NARROW_FLUX, (16, 16)),
    "klein": ModelSpec(comfy.supported_models.Flux2, KLEIN, NARROW_FLUX2, (128, 128)),
    "flux2": ModelSpec(comfy.supported_models.Flux2, FLUX2, NARROW_FLUX2, (128, 128)),
    "qwen": ModelSpec(comfy.supported_models.QwenImage, QWEN, NARROW_QWEN, (64, 64)),
    "z_image": ModelSpec(comfy.supported_models.ZImage, Z_IMAGE, NARROW_Z_IMAGE, (16, 16)),
}


@torch.no_grad()
def randomize_weights(network: torch.nn.Module, seed: int = 0) -> None:
    """Randomize `network` in place, scaled so that activations stay near unit size and every layer contributes."""
    generator = torch.Generator(next(network.parameters()).device.type).manual_seed(seed)
    for name, parameter in sorted(network.named_parameters()):
        if parameter.ndim > 1:
            parameter.uniform_(-1, 1, generator=generator).mul_(
                0.03 if "embedding" in name else parameter[0].numel() ** -0.5
            )
        else:
            parameter.uniform_(-0.1, 0.1, generator=generator).add_(0 if name.endswith("bias") else 1)


def build_random_model(
    family: str,
    inpainting: bool = True,
    narrow: bool = True,
    dtype: torch.dtype = torch.float32,
    **config_overrides: Any,
) -> Any:
    """Return a MODEL of `family`, a key of `MODEL_SPECS`.

    `config_overrides` are network constructor arguments, such as `depth` for fewer blocks at full width.
    """
    config_class, config, narrow_overrides, channels = MODEL_SPECS[family]
    config = config | (narrow_overrides if narrow else {}) | {"in_channels": channels[inpainting]} | config_overrides
    model = build_model(config_class(config), dtype)
    if family == "sd3":  # a buffer, normally loaded from the checkpoint
        model.model.diffusion_model.pos_embed.uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
    # Full-size models are randomized on the load device, since a GPU samples billions of weights much faster.
    randomize_weights(model.model.diffusion_model if narrow else model.model.diffusion_model.to(model.load_device))
    return model


def build_random_clip(family: str, narrow: bool = True) -> Any:
    """Return a CLIP. With `narrow` it has few, small layers but the family's context width, so real tokens fit it."""
    config_class, config, *_ = FAMILIES[family]
    layer_overrides = {"num_hidden_layers": 3, "intermediate_size": 64} if narrow else {}
    options = {f"clip_{letter}_model_config": layer_overrides for letter in "lhg"}
    # A full-size T5 would not fit in memory together with Flux.
    options["t5xxl_model_config"] = {"num_layers": 1, "d_ff": 64, "num_heads": 1}
    # SD3 selects its text encoders by the keys of the state dict.
    encoders = {f"text_encoders.clip_{letter}.transformer.text_model.final_layer_norm.weight": None for letter in "lg"}
    clip = comfy.sd.CLIP(config_class(config).clip_target(encoders if family == "sd3" else {}), model_options=options)
    randomize_weights(clip.cond_stage_model)
    return clip


def build_random_vae(family: str, narrow: bool = True) -> Any:
    channels = FAMILIES[family].config_class.latent_format.latent_channels
    config = (
        {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 1}
        if narrow
        else {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    )
    config |= {
        "double_z": True,
        "z_channels": channels,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "attn_resolutions": [],
    }
    network = comfy.ldm.models.autoencoder.AutoencoderKL(embed_dim=channels, ddconfig=dict(config))
    randomize_weights(network)
    vae = comfy.sd.VAE(network.state_dict(), config={"params": {"embed_dim": channels, "ddconfig": config}})
    vae.latent_channels = channels
    return vae


def get_full_size_sd2_file() -> Path:
    """Return the path of an SD2 inpainting checkpoint (2.6 GB) for the stock loader, and write it on first use."""
    path = ROOT / ".build" / "random-sd2-inpainting.safetensors"
    if not path.exists():
        model, clip, vae = (
            build_random_model("sd2", narrow=False),
            build_random_clip("sd2", narrow=False),
            build_random_vae("sd2", narrow=False),
        )
        model.model.diffusion_model.half()
        temporary_path = path.with_suffix(".part")
        comfy.sd.save_checkpoint(str(temporary_path), model, clip, vae)
        temporary_path.replace(path)
    return path
