import easel  # noqa: F401  (puts ComfyUI on the path)

# isort: split
import gc

import pytest
import torch
from hypothesis import settings

from easel.harness import checkpoints
from easel.harness.calls import Checkpoint
from easel.harness.miniature.examples import make_held_out_cases
from easel.harness.random_models import build_random_clip, build_random_model, build_random_vae

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign each file's tests, and all tests that use the server, to one worker, so that fixtures are built once."""
    for item in items:
        group_name = f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group("server" if "server" in item.fixturenames else group_name))


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which ComfyUI and the trainers trigger often."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # otherwise extension modules report their objects as leaked


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _miniature_tokens():
    with checkpoints.use_temporary_embeddings_directory():
        yield


@pytest.fixture
def embeddings():
    with checkpoints.use_temporary_embeddings_directory() as directory:
        yield directory


@pytest.fixture(scope="session")
def miniature():
    return checkpoints.load_miniature()


@pytest.fixture(scope="session")
def multi_view():
    return checkpoints.load_miniature(multi_view=True)


@pytest.fixture(scope="session")
def scene():
    """(target, mask, reference) of one held-out scene."""
    case = make_held_out_cases(1)
    return case.target, case.mask, case.reference


@pytest.fixture
def job(miniature, scene):
    return miniature.build_fill_job(*scene)


@pytest.fixture
def small_job(miniature, scene):
    """A job with a quarter of the pixels, for tests that do not measure image quality."""
    return miniature.build_fill_job(*scene, panel_size=64)


class LazyClipModels(dict):
    """Random CLIP models by family, built on first access."""

    def __missing__(self, family):
        return self.setdefault(family, build_random_clip(family))


@pytest.fixture(scope="session")
def clips():
    return LazyClipModels()


@pytest.fixture(scope="session")
def family_job(clips, scene):
    """A factory of sampler inputs for a narrow random model of any family."""

    def build_job(family, inpainting=True, references=1):
        components = build_random_model(family, inpainting), clips[family], build_random_vae(family)
        checkpoint = Checkpoint(*components, text="two views of a toy", panel_size=64)
        target, mask, reference = scene
        return checkpoint.build_fill_job(
            target, mask, torch.cat([reference.roll(20 * view, 2) for view in range(references)])
        )

    return build_job
