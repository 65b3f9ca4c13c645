from functools import cache

import pytest
import torch
from comfy.patcher_extension import WrappersMP

from easel.harness.editing_models import build_editing_checkpoint, get_skip_reason
from easel.harness.official_graphs import OFFICIAL_TEMPLATES

build_cached_checkpoint = cache(build_editing_checkpoint)


@pytest.fixture
def name(template_name):
    """The model's name. A test parametrizes either this or `template_name`."""
    return OFFICIAL_TEMPLATES[template_name].model_name


@pytest.fixture
def checkpoint(name):
    if (reason := get_skip_reason(name)) is not None:
        pytest.skip(reason)
    return build_cached_checkpoint(name)


@pytest.fixture
def image(name):
    """A smooth image. It is square on H3, which enlarges a reference to 1024 pixels on its short side."""
    coarse = torch.rand(1, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, (64, 64 if name == "h3" else 128), mode="bilinear").movedim(1, -1)


@pytest.fixture
def mask(image):
    mask = torch.zeros(image.shape[:-1])
    mask[:, 16:48, 32:64] = 1
    return mask


@pytest.fixture
def build_job(checkpoint, image, mask):
    """A factory of fill jobs whose panel is `target` itself."""

    def build_fill_job(target=image, hole=mask, reference=0.5 * image):
        panel_size = 64 if image.shape[2] == 64 else 96
        return checkpoint.build_fill_job(target, hole, reference, zoom=False, grow=0, blend=0, panel_size=panel_size)

    return build_fill_job


@pytest.fixture
def record_passes():
    """A function that returns (a clone of a model that skips its network, the list of that clone's forward passes)."""

    def add_recorder(model):
        passes, model = [], model.clone()

        def record_inputs(_, x, sigma, concat, context, control, options, **extras):
            passes.append({"x": x, "sigma": float(sigma[0]), "context": context, "options": options, **extras})
            return x.clone()

        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "test", record_inputs)
        return model, passes

    return add_recorder
