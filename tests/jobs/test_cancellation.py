"""Preprocessing reports progress and stops on Cancel."""

import comfy.model_management as host
import comfy.utils
import pytest
import torch

from easel.harness.calls import call_node
from easel.harness.outpainting import run_ipm_training, write_training_dataset
from easel.harness.token_training import redirect_comfyui_directories
from easel.nodes.fill.sampling import LeftRefillConditioning
from easel.nodes.train.datasets import CollectPictures, LoadPictureFolder
from easel.training.dataset_index import hash_directory_metadata
from easel.training.images import TrainingImage


@pytest.fixture
def reported_fractions(monkeypatch):
    """The progress fractions reported so far. The first one between 0 and 1 sets ComfyUI's interrupt flag."""
    fractions = []

    def record_progress(value, total, *_, **__):
        fractions.append(value / total)
        if 0 < value < total:
            host.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", record_progress)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    yield fractions
    host.interrupt_current_processing(False)


@pytest.fixture
def image_directory(tmp_path):
    with redirect_comfyui_directories(tmp_path):
        yield write_training_dataset(tmp_path / "input" / "images", 4)


def test_load_picture_folder_stops_on_interrupt(image_directory, reported_fractions):
    with pytest.raises(host.InterruptProcessingException):
        call_node(LoadPictureFolder, folder=image_directory.name)
    assert max(reported_fractions) == 0.25


def test_collect_pictures_stops_on_interrupt(reported_fractions):
    images, masks = [torch.rand(1, 8, 8, 3)] * 4, [torch.ones(1, 8, 8)]
    with pytest.raises(host.InterruptProcessingException):
        call_node(CollectPictures, image=images, subject_mask=masks, caption=[""], tag=[""], confidence=[1.0])
    assert max(reported_fractions) == 0.125


def test_train_ipm_stops_while_loading_images(miniature, image_directory, reported_fractions, monkeypatch):
    loaded_names, load_pixels = [], TrainingImage.load_pixels
    monkeypatch.setattr(
        TrainingImage, "load_pixels", lambda image, size: loaded_names.append(image.name) or load_pixels(image, size)
    )
    with pytest.raises(host.InterruptProcessingException):
        run_ipm_training(miniature, image_directory)
    assert len(loaded_names) <= 2


def test_fill_preparation_reports_progress(small_job, reported_fractions):
    with pytest.raises(host.InterruptProcessingException):
        call_node(LeftRefillConditioning, **small_job, denoise=0.5)
    assert 0 < max(reported_fractions) < 1


def test_interrupted_directory_hash_returns_early_and_leaves_the_flag_set(image_directory, reported_fractions):
    complete_hash = hash_directory_metadata(image_directory)
    host.interrupt_current_processing()
    assert hash_directory_metadata(image_directory) != complete_hash
    assert host.processing_interrupted()
