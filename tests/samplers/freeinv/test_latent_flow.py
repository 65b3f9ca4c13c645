"""Optical flow between latents, and temporal smoothing along it."""

import pytest
import torch
from torchvision.transforms.functional import gaussian_blur

from easel.samplers.freeinv.latent_flow import LatentFlow, estimate_latent_flow


@pytest.fixture
def texture():
    noise = gaussian_blur(torch.randn(1, 4, 48, 80), 7, 1.5)
    return noise / noise.std()


@pytest.mark.parametrize(("dx", "dy"), [(0, 0), (1, 0), (-3, 2), (5, -1)])
def test_flow_recovers_translation(texture, dx, dy):
    flow = estimate_latent_flow(texture[0], texture[0].roll((dy, dx), (1, 2)))[0, :, 12:-12, 12:-12]
    assert torch.allclose(flow.mean((1, 2)), torch.tensor([dx, dy]).float(), atol=0.15)


def test_smoothing_follows_motion_and_stops_at_a_cut(texture):
    latents = torch.cat([*(texture.roll(2 * frame, 3) for frame in range(3)), texture.flip(1, 2)])
    changes = torch.zeros_like(latents)
    changes[0, :, 20:24, 30:34] = 1
    smoothed = LatentFlow(latents).smooth_along_flow(changes)
    assert smoothed[2, :, 20:24, 34:38].mean() > 0.4
    assert smoothed[2, :, 20:24, 29:33].abs().mean() < 0.04
    assert smoothed[3].abs().max() < 0.1
