"""Compare Reconstruction: the PSNR and difference image of a VAE round trip."""

import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from easel.harness.calls import call_node
from easel.nodes.edit.editing import CompareReconstruction


def test_psnr_covers_the_vae_center_crop():
    original = torch.rand(1, 70, 75, 4)
    crop = original[:, 3:67, 1:73, :3]
    result = (crop + 0.02 * torch.randn(crop.shape)).clamp(0, 1)
    psnr, difference = call_node(CompareReconstruction, original=original, result=result, gain=2.0)
    assert psnr == pytest.approx(peak_signal_noise_ratio(crop.numpy(), result.numpy(), data_range=1), abs=0.01)
    assert torch.allclose(difference, 2 * (result - crop).abs())


def test_identical_images_have_finite_psnr():
    images = torch.rand(2, 8, 8, 3)
    assert call_node(CompareReconstruction, original=images, result=images)[0] == 100


@pytest.mark.parametrize(("shape", "message"), [((3, 64, 256, 3), "256x64.*64x64"), ((2, 64, 64, 3), "has 3.*has 2")])
def test_mismatched_size_or_batch_size_raises(shape, message):
    with pytest.raises(ValueError, match=message):
        call_node(CompareReconstruction, original=torch.rand(shape), result=torch.rand(3, 64, 64, 3))


@pytest.mark.parametrize("input_name", ["original", "result"])
def test_nan_in_either_input_raises(input_name):
    inputs = {"original": torch.rand(1, 8, 8, 3), "result": torch.rand(1, 8, 8, 3)}
    inputs[input_name][0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"`{input_name}` holds NaN"):
        call_node(CompareReconstruction, **inputs)
