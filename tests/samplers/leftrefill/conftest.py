import comfy.controlnet
import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.ldm.flux.controlnet import ControlNetFlux

from easel.harness.random_models import FLUX, NARROW_FLUX, randomize_weights
from easel.harness.token_training import load_turntable_checkpoint


@pytest.fixture
def flux_controlnet():
    config = {**FLUX, **NARROW_FLUX, "in_channels": 16, "image_model": None}
    network = ControlNetFlux(**config, operations=comfy.ops.disable_weight_init, dtype=torch.float32)
    randomize_weights(network)
    device = comfy.model_management.get_torch_device()
    return comfy.controlnet.ControlNet(network, load_device=device, extra_conds=["y", "guidance"])


@pytest.fixture(scope="module")
def turntable_checkpoint(miniature):
    """The miniature with the novel-view tokens and LoRA from Train LeftRefill."""
    return load_turntable_checkpoint(miniature)
