"""Installation of the sample inputs across ComfyUI restarts."""

import shutil

import folder_paths
import pytest

from easel.nodes import samples

SAMPLE_NAMES = {path.name for path in samples.SAMPLES_DIRECTORY.glob("easel-*")}


@pytest.fixture
def input_directory(tmp_path):
    (directory := tmp_path / "entrée").mkdir()
    return directory


def install_and_list_samples(input_directory):
    """Install the samples as a ComfyUI start does, and return the names in `input_directory`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder_paths, "input_directory", str(input_directory))
        samples.install_samples()
    return {path.name for path in input_directory.glob("*")}


def test_existing_file_is_not_overwritten(input_directory):
    (input_directory / "easel-cat.jpg").write_text("user content")
    assert install_and_list_samples(input_directory) == SAMPLE_NAMES
    assert (input_directory / "easel-cat.jpg").read_text() == "user content"


def test_each_sample_is_installed_only_once(input_directory, tmp_path, monkeypatch):
    install_and_list_samples(input_directory)
    (input_directory / "easel-cat.jpg").unlink()
    shutil.rmtree(input_directory / "easel-scenes")
    assert install_and_list_samples(input_directory) == SAMPLE_NAMES - {"easel-cat.jpg", "easel-scenes"}

    shutil.rmtree(input_directory)
    monkeypatch.setattr(samples, "SAMPLES_DIRECTORY", shutil.copytree(samples.SAMPLES_DIRECTORY, tmp_path / "release"))
    (samples.SAMPLES_DIRECTORY / "easel-new.png").touch()
    assert install_and_list_samples(input_directory) == {"easel-new.png"}
    (input_directory / "easel-new.png").unlink()
    assert not install_and_list_samples(input_directory)


def test_each_input_directory_receives_samples(input_directory, tmp_path):
    assert install_and_list_samples(input_directory) == SAMPLE_NAMES
    assert install_and_list_samples(tmp_path / "other") == SAMPLE_NAMES


def test_unwritable_directory_warns_and_is_retried(tmp_path, caplog):
    (unwritable_path := tmp_path / "input").touch()
    assert not install_and_list_samples(unwritable_path)
    assert "could not be copied" in caplog.text
    unwritable_path.unlink()
    assert install_and_list_samples(unwritable_path) == SAMPLE_NAMES
