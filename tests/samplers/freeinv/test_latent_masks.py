"""Downsampling of a user's mask to a latent's resolution."""

import pytest
import torch

from easel.samplers.freeinv.latent_masks import resize_mask_to_latent


@pytest.mark.parametrize("shape", [(500, 741), (1, 500, 741), (1, 1, 500, 741)])
def test_mask_pixel_maps_to_the_latent_pixel_that_encodes_it(shape):
    mask = torch.zeros(shape)
    mask[..., 2 + 8 * 60, 2 + 8 * 91 - 1] = 1  # VAE Encode crops 2 pixels from the top and from the left
    assert resize_mask_to_latent(mask, torch.zeros(3, 4, 62, 92))[0, 0].nonzero().tolist() == [[60, 90]]


def test_video_masks_follow_temporal_compression_of_the_vae():
    masks = torch.zeros(9, 64, 64)
    masks[[0, 1, 4, 5], 0, [0, 8, 16, 24]] = 1
    latent_mask = resize_mask_to_latent(masks, torch.zeros(1, 16, 3, 8, 8))
    assert latent_mask[0, 0, :, 0].nonzero().tolist() == [[0, 0], [1, 1], [1, 2], [2, 3]]


def test_load_image_placeholder_is_treated_as_no_mask():
    assert resize_mask_to_latent(torch.zeros(1, 64, 64), torch.zeros(1, 4, 12, 16)) is None


def test_empty_mask_is_rejected():
    with pytest.raises(ValueError, match="`mask` is empty"):
        resize_mask_to_latent(torch.zeros(1, 96, 128), torch.zeros(1, 4, 12, 16))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 128, 128), "128x128.*16x12 latent"), ((2, 96, 128), r"`latent` has 3 \w+,? but `mask` has 2")],
)
def test_mask_with_wrong_aspect_ratio_or_batch_size_is_rejected(shape, message):
    with pytest.raises(ValueError, match=message):
        resize_mask_to_latent(torch.ones(shape), torch.zeros(3, 4, 12, 16))
