"""The trained miniature as ComfyUI's MODEL, CLIP, VAE and CONTROL_NET."""

from pathlib import Path

import comfy.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import torch
from comfy.supported_models_base import BASE
from safetensors.torch import load_file

from .networks import CLIP_CONFIG, UNET_CONFIG, VAE_CONFIG, Miniature, build_control_network
from .scenes import CAPTION_WORDS

WEIGHTS_DIRECTORY = Path(__file__).resolve().parent / "weights"


def build_model(config: BASE, dtype: torch.dtype = torch.float32) -> comfy.model_patcher.ModelPatcher:
    """Return an uninitialized MODEL for `config`. The stock loaders recognize only full-width networks."""
    config.set_inference_dtype(dtype, None)
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.ModelPatcher(config.get_model({}, device=devices[1]), *devices)


def load_unet_weights(multi_view: bool = False) -> dict[str, torch.Tensor]:
    weights = {name: value.float() for name, value in load_file(WEIGHTS_DIRECTORY / "unet.safetensors").items()}
    if multi_view:
        delta = load_file(WEIGHTS_DIRECTORY / "unet-multi-view.safetensors")
        weights = {name: value + delta[name] * delta[f"{name}.step"] for name, value in weights.items()}
    return weights


def load_model(multi_view: bool = False, dtype: torch.dtype = torch.float32) -> comfy.model_patcher.ModelPatcher:
    model = build_model(Miniature(UNET_CONFIG), dtype)
    model.model.diffusion_model.load_state_dict(load_unet_weights(multi_view))
    return model


def load_clip(embedding_directory: list[str] | None = None) -> comfy.sd.CLIP:
    options = {"clip_h_model_config": CLIP_CONFIG}
    clip = comfy.sd.CLIP(Miniature(UNET_CONFIG).clip_target(), embedding_directory, model_options=options)
    weights = load_file(WEIGHTS_DIRECTORY / "clip.safetensors")
    token_ids = sorted({token for token, _ in clip.tokenize(" ".join(CAPTION_WORDS))["h"][0]})
    # Tokens outside the training vocabulary have zero embeddings.
    embedding_table = torch.zeros(49408, CLIP_CONFIG["hidden_size"], dtype=torch.float16)
    embedding_table[token_ids] = weights.pop("word_rows")
    transformer = clip.cond_stage_model.clip_h.transformer
    transformer.text_model.load_state_dict({**weights, "embeddings.token_embedding.weight": embedding_table})
    torch.nn.init.eye_(transformer.text_projection.weight)
    return clip


def load_vae() -> comfy.sd.VAE:
    return comfy.sd.VAE(load_file(WEIGHTS_DIRECTORY / "vae.safetensors"), config={"params": dict(VAE_CONFIG)})


def load_controlnet() -> comfy.controlnet.ControlNet:
    network = build_control_network()
    weights = {**load_unet_weights(), **load_file(WEIGHTS_DIRECTORY / "controlnet.safetensors")}
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
    return comfy.controlnet.ControlNet(network, load_device=comfy.model_management.get_torch_device())
