"""Differentiable module copies of quantized, LoRA-patched and dynamically loaded checkpoints."""

import ctypes
import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import comfy_aimdo.host_buffer
import comfy_aimdo.model_vbar
import pytest
import torch
from safetensors.torch import load_file

from easel.harness.calls import Checkpoint
from easel.harness.devices import CPU, simulate_gpu
from easel.harness.miniature import loading
from easel.harness.miniature.networks import UNET_CONFIG, Miniature
from easel.harness.token_training import train_tokens
from easel.training.leftrefill.prompts import TextEncoders
from easel.training.leftrefill.run import build_objective
from easel.training.trainable_copies import copy_vae

FP8 = torch.float8_e4m3fn
LORA_KEY = "diffusion_model.middle_block.1.proj_out.weight"


def load_fp8_and_dequantized_models():
    """Return (the miniature as ComfyUI loads it from a scaled-fp8 file, a float32 model with the same values)."""
    dequantized, weights, config = loading.load_model(), loading.load_unet_weights(), Miniature(UNET_CONFIG)
    for name, layer in dequantized.model.diffusion_model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            scale = weights[f"{name}.scale_weight"] = layer.weight.detach().abs().max() / 400
            weights[f"{name}.weight"] = (layer.weight.detach() / scale).to(FP8)
            layer.weight.data = weights[f"{name}.weight"].float() * scale
    weights["scaled_fp8"] = torch.zeros(0, dtype=FP8)
    weights, _ = comfy.utils.convert_old_quants(weights)
    config.quant_config = comfy.utils.detect_layer_quantization(weights, "")
    with torch.inference_mode():
        config.set_inference_dtype(torch.float32, torch.float32)
        quantized = comfy.model_patcher.ModelPatcher(config.get_model({}), CPU, CPU)
        quantized.model.load_model_weights(weights)
    return quantized, dequantized


@pytest.mark.parametrize("train", ["tokens and LoRA", "tokens and U-Net"])
def test_fp8_model_with_lora_is_copied_like_its_dequantized_model(fill_config, train):
    delta, inputs = 0.05 * torch.randn(128, 128), (torch.randn(1, 9, 8, 16), torch.ones(1), torch.randn(1, 77, 64))
    outputs = []
    for model in load_fp8_and_dequantized_models():
        model.add_patches({LORA_KEY: (delta,)})
        with torch.inference_mode():
            comfy.model_management.load_models_gpu([model])  # merges and rounds the LoRA into the fp8 weights
        objective, adapter = build_objective(replace(fill_config, model=model, train=train))
        outputs.append(objective.unet(*inputs))
        outputs[-1].sum().backward()
        assert all(parameter.grad is not None for parameter in adapter.parameters())
        assert all(not value.any() for key, value in adapter.export_lora(model).items() if "lora_down" not in key)
    assert torch.allclose(*outputs, atol=1e-4)


def test_text_encoder_copies_are_not_upcast(clips):
    for clip in (clips["sd15"], clips["sdxl"]):
        copied, original = TextEncoders(clip, CPU).frozen_model, clip.cond_stage_model
        assert comfy.model_management.module_size(copied) <= comfy.model_management.module_size(original)


def test_packed_integer_weights_are_rejected(fill_config):
    model = loading.load_model()
    comfy.utils.set_attr_param(model.model, LORA_KEY, torch.zeros(128, 136, dtype=torch.uint8))
    with pytest.raises(ValueError, match=f"{LORA_KEY}.*uint8.*GGUF.*safetensors"):
        build_objective(replace(fill_config, model=model))


@pytest.fixture
def dynamic_vram_checkpoint(monkeypatch):
    """The miniature under dynamic VRAM, from a loader that cannot reload it. The CUDA allocator is mocked."""
    patcher_class = comfy.model_patcher.ModelPatcherDynamic
    pointer = ctypes.pointer(ctypes.c_int())  # cannot be deep-copied
    allocator = Mock(alloc=lambda size: (pointer, 0, size), loaded_size=lambda: 0, free_memory=lambda size: 0)
    monkeypatch.setattr(comfy_aimdo.model_vbar, "ModelVBAR", lambda *_, **__: allocator)
    monkeypatch.setattr(
        comfy_aimdo.host_buffer, "HostBuffer", lambda *_, **__: SimpleNamespace(size=0, pointer=pointer)
    )
    monkeypatch.setattr(patcher_class, "__new__", lambda cls, *_, **__: object.__new__(cls))
    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", patcher_class)
    with simulate_gpu():
        model = loading.load_model()
        model = patcher_class(model.model, model.load_device, model.offload_device)
        clip = loading.load_clip()
        clip.patcher.load_device = CPU  # training runs it once, which on a GPU would need the real allocator
        clip.patcher.register_load_device(CPU)
        with torch.inference_mode():
            comfy.model_management.load_models_gpu([model])
        yield Checkpoint(model, clip, loading.load_vae(), panel_size=64)


@pytest.mark.usefixtures("turntable_directory")
def test_training_under_dynamic_vram_does_not_restage_the_vae(dynamic_vram_checkpoint, embeddings, caplog):
    vae = dynamic_vram_checkpoint.vae
    with caplog.at_level(logging.DEBUG):
        with torch.inference_mode():
            comfy.model_management.load_models_gpu([vae.patcher])  # as every VAE call does
        trained = train_tokens(dynamic_vram_checkpoint, "toys", {}, steps=2, batch=1)
    assert caplog.text.count("AutoencoderKL prepared for dynamic VRAM") == 1
    assert all(tokens.isfinite().all() for tokens in load_file(embeddings / trained.tokens).values())
    original, copied = (wrapper.first_stage_model.encoder.mid.block_1.conv1 for wrapper in (vae, copy_vae(vae)))
    assert hasattr(original, "_v")
    assert not hasattr(copied, "_v"), "once offloaded, the copy would use the original's VRAM"


@pytest.mark.usefixtures("turntable_directory")
def test_fp8_and_dequantized_models_train_the_same_tokens(miniature, embeddings):
    checkpoints = [
        train_tokens(Checkpoint(model, miniature.clip, miniature.vae, panel_size=64), "toys", {}, steps=2, batch=1)
        for model in load_fp8_and_dequantized_models()
    ]
    actual, expected = (load_file(embeddings / checkpoint.tokens)["clip_h"] for checkpoint in checkpoints)
    assert torch.allclose(actual, expected, atol=1e-6)
