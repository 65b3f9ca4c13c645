"""The committed weights of the miniature models."""

from collections import Counter

import torch

from easel.harness.images import load_stereo_motorcycle
from easel.harness.miniature.loading import WEIGHTS_DIRECTORY


def test_miniature_vae_reconstructs_a_held_out_photo(miniature):
    image = load_stereo_motorcycle()[0][:, 100:356, 300:556]
    with torch.inference_mode():
        error = (miniature.vae.decode(miniature.vae.encode(image)) - image).square().mean()
    assert -10 * error.log10() > 19


def test_weight_files_stay_within_their_size_budgets():
    bytes_by_model = Counter()
    for path in WEIGHTS_DIRECTORY.iterdir():
        model_names = (
            model_name for model_name in ("multi-view", "turntable", "causal", "transformer") if model_name in path.name
        )
        bytes_by_model[next(model_names, "base")] += path.stat().st_size
    assert bytes_by_model["base"] < 15e6
    assert bytes_by_model["multi-view"] < 10e6
    assert bytes_by_model["turntable"] < 12e6
    assert bytes_by_model["transformer"] < 5e6
    assert bytes_by_model["causal"] < 5e6
