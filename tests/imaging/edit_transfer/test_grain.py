import numpy as np
import pytest
import skimage.data
import torch

from easel.harness.synthetic_edits import make_ellipse_mask, run_paste_edit, simulate_editor_output
from easel.imaging.core.compositing import alpha_blend
from easel.imaging.core.filters import gaussian_blur
from easel.imaging.core.geometry import Size
from easel.imaging.photometric.grain import match_grain

WEIGHT = make_ellipse_mask(Size(256, 256), radius=0.3).float().numpy()
FLAT_IMAGE = np.full((256, 256, 3), 0.5, np.float32)


def measure_grain(image):
    """Return the standard deviation, the chrominance fraction and the lag-1 autocorrelation of `image`."""
    grain = image - image.mean((0, 1), np.float64)
    return grain.std(), grain.std(-1, ddof=1).mean() / grain.std(), (grain[1:] * grain[:-1]).mean() / grain.var()


@pytest.mark.parametrize(("channel_count", "sigma"), [(1, 0.1), (3, 0.1), (1, 0.9)])
def test_a_smooth_patch_gets_grain_of_the_same_strength_color_and_size(channel_count, sigma):
    noise = gaussian_blur(torch.randn(256, 256, 3).numpy(), sigma)[..., :channel_count]
    image = FLAT_IMAGE + 0.02 * noise / noise.std()
    std, chrominance, autocorrelation = measure_grain(match_grain(FLAT_IMAGE.copy(), image, WEIGHT))
    expected_std, expected_chrominance, expected_autocorrelation = measure_grain(image)
    assert std == pytest.approx(expected_std, rel=0.2)
    assert chrominance == pytest.approx(expected_chrominance, abs=0.15)
    assert autocorrelation == pytest.approx(expected_autocorrelation, abs=0.15)


def test_a_patch_that_has_the_grain_gets_no_more():
    image, patch = FLAT_IMAGE + 0.02 * torch.randn(2, 256, 256, 3).numpy()
    assert (match_grain(patch.copy(), image, WEIGHT) - patch).std() < 0.005


def test_texture_that_the_model_preserved_around_the_patch_is_not_grain():
    grass = skimage.data.grass()[:256, :256, None].repeat(3, -1) / np.float32(255)
    patch = alpha_blend(grass, FLAT_IMAGE, WEIGHT)
    np.testing.assert_array_equal(match_grain(patch.copy(), grass, WEIGHT), patch)


def test_an_inserted_object_gets_the_grain_of_the_original():
    scene = torch.from_numpy(skimage.data.rocket()) / 255
    object_mask = make_ellipse_mask(Size.from_image(scene), 0.3, 0.4, 0.2)
    edited = torch.where(object_mask[..., None], torch.tensor([0.8, 0.5, 0.2]), scene)
    result = simulate_editor_output(edited, Size(216, 320))
    image = run_paste_edit(scene + 0.015 * torch.randn(*object_mask.shape, 1), result)[0]
    assert measure_grain(image[130:210, 160:220].numpy())[0] == pytest.approx(0.015, rel=0.25)
