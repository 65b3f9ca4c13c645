"""Every job on 5-D latents: ComfyUI's Wan and LTX-Video models with their VAEs, narrow and with random weights."""

import json

import comfy.ldm.wan.vae
import comfy.sd
import comfy.supported_models
import nodes as stock
import pytest
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

from easel.harness.calls import call_node, run_fill
from easel.harness.editing import sample_edited_latent
from easel.harness.miniature.loading import build_model
from easel.harness.outpainting import sample_with_ipm
from easel.harness.random_models import randomize_weights
from easel.nodes.fill.canvas import StitchCanvas


def build_wan():
    sizes = {"dim": 48, "ffn_dim": 64, "num_heads": 2, "num_layers": 1, "text_dim": 32}
    model = build_model(comfy.supported_models.WAN21_T2V({"image_model": "wan2.1", "model_type": "t2v", **sizes}))
    network = comfy.ldm.wan.vae.WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True])
    randomize_weights(network)
    return model, comfy.sd.VAE(network.state_dict())


def build_ltx():
    sizes = {"attention_head_dim": 12, "num_attention_heads": 2, "cross_attention_dim": 24, "caption_channels": 32}
    model = build_model(comfy.supported_models.LTXV({"image_model": "ltxv", "num_layers": 1, **sizes}))
    config = {"dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm"}
    config |= {"latent_log_var": "uniform", "blocks": [["compress_all", 1]] * 3 + [["res_x", 1]]}
    network = VideoVAE(config=config)
    randomize_weights(network)
    for buffer in network.buffers():
        buffer.fill_(1)
    return model, comfy.sd.VAE(network.state_dict(), metadata={"config": json.dumps({"vae": config})})


@pytest.fixture(scope="module", params=[build_wan, build_ltx], ids=["wan", "ltx"])
def model_inputs(request):
    model, vae = request.param()
    randomize_weights(model.model.diffusion_model)
    prompts = {
        name: [[torch.randn(1, 5, 32), {"attention_mask": torch.ones(1, 5, dtype=torch.long)}]]
        for name in ("positive", "negative")
    }
    return {"model": model, "vae": vae, **prompts}


def test_fill_treats_two_targets_as_separate_images(model_inputs, scene):
    target, mask, reference = scene
    targets = torch.cat([target, 1 - target])
    outputs = call_node(StitchCanvas, target=targets, mask=mask, reference=reference, panel_size=64)[:3]
    job = model_inputs | dict(zip(("canvas", "mask", "layout"), outputs, strict=True))
    change = (run_fill(job, steps=2) - targets).abs().amax(-1)
    assert (change * mask).amax((1, 2)).min() > 0.1
    assert change.amin((1, 2)).max() == 0


def test_outpainting_changes_only_the_masked_region(model_inputs, scene):
    mask = torch.ones(1, 64, 128)
    mask[..., :64] = 0
    job = model_inputs | {"image": scene[0][:, :64], "mask": mask}
    first, second = (sample_with_ipm(job, steps=4, seed=seed) for seed in (0, 1))
    unmasked_difference, masked_difference = (first - second).abs().chunk(2, -1)
    assert first.shape[2] == 1
    assert unmasked_difference.max() < 1e-4
    assert masked_difference.max() > 0.1


def test_video_edit_changes_only_the_masked_region(model_inputs):
    latent = call_node(stock.VAEEncode, vae=model_inputs["vae"], pixels=torch.rand(9, 64, 128, 3))
    mask = torch.ones(9, 64, 128)
    mask[..., :64] = 0
    job = {name: model_inputs[name] for name in ("model", "positive", "negative")}
    job |= {"source": model_inputs["negative"], "latent": latent, "mask": mask}
    for preserve in (0.0, 1.0):
        edited = sample_edited_latent(job, steps=2, editor="none", preserve=preserve)
        unmasked_change, masked_change = (edited - latent["samples"]).abs().chunk(2, -1)
        assert edited.shape[2] > 1
        assert unmasked_change.max() < 1e-4
        assert masked_change.mean() > 1e-4
