import pytest
import torch

from easel.harness.outpainting import write_training_dataset
from easel.harness.token_training import redirect_comfyui_directories, write_turntables
from easel.training.leftrefill.run import RefillTrainingConfig
from easel.training.leftrefill.tasks import SceneDataset


@pytest.fixture(autouse=True)
def output_directory(tmp_path):
    with redirect_comfyui_directories(tmp_path):
        yield tmp_path / "output"


@pytest.fixture
def image_directory(tmp_path):
    """An IPM dataset of three images, each with a mask and a caption."""
    return write_training_dataset(tmp_path / "input" / "scenes", 3)


@pytest.fixture
def single_image_directory(tmp_path):
    """The smallest IPM dataset. Its one image gives two examples."""
    return write_training_dataset(tmp_path / "input" / "scene", 1)


@pytest.fixture
def turntable_directory(tmp_path):
    """The LeftRefill dataset `toys`: three scenes of four posed views."""
    return write_turntables(tmp_path / "input" / "toys", 3, view_count=4)


@pytest.fixture
def fill_config(miniature, turntable_directory):
    dataset = SceneDataset(turntable_directory, "fill", 1, 64)
    return RefillTrainingConfig(miniature.model, miniature.clip, miniature.vae, dataset)


@pytest.fixture
def flatten_weights():
    """A function that concatenates the state dicts of its modules into one vector."""
    return lambda *modules: torch.cat(
        [value.flatten().float() for module in modules for value in module.state_dict().values()]
    )
