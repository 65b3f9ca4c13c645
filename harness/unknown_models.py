"""Narrow real networks with random weights that belong to no Easel family."""

from .editing_models import EDITING_MODELS
from .narrow_models import NarrowModel
from .random_models import FLUX, NARROW_CONTEXT_DIM, NARROW_FLUX, NARROW_QWEN, NARROW_Z_IMAGE, Z_IMAGE

UNKNOWN_MODELS = {
    "lumina2": NarrowModel(
        "Lumina2", Z_IMAGE | NARROW_Z_IMAGE | {"in_channels": 16, "pad_tokens_multiple": None}, pixels_per_latent=8
    ),
    "longcat": NarrowModel(
        "LongCatImage",
        FLUX | NARROW_FLUX | {"in_channels": 16, "vec_in_dim": None, "context_in_dim": NARROW_CONTEXT_DIM},
        pixels_per_latent=8,
    ),
    "mage": NarrowModel("MageFlow", NARROW_QWEN | {"image_model": "mage_flow"}),
    "ideogram4": NarrowModel(
        "Ideogram4",
        {key: value for key, value in EDITING_MODELS["ideogram"].config.items() if key != "ref_in_channels"},
    ),
}
