"""Installation of the templates' sample inputs into ComfyUI's input directory."""

import logging
import os
import shutil
from pathlib import Path

import folder_paths

from ..storage import atomic_write

SAMPLES_DIRECTORY = Path(__file__).resolve().parents[1] / "samples"
# Lists every path that has been installed. It is in the user directory, so it persists when `input` is emptied.
MANIFEST_FILENAME = "easel-samples.txt"


def install_samples() -> None:
    """Copy each sample once, without overwriting. An `OSError` is only logged, so that the nodes still load."""
    input_directory = Path(folder_paths.get_input_directory())
    manifest_path = Path(folder_paths.get_user_directory()) / MANIFEST_FILENAME
    try:
        installed_paths = manifest_path.read_bytes().splitlines() if manifest_path.exists() else []
        new_paths = [input_directory / sample_path.name for sample_path in SAMPLES_DIRECTORY.glob("easel-*")]
        new_paths = [path for path in new_paths if os.fsencode(path) not in installed_paths]
        for path in new_paths:
            if not path.exists():
                with atomic_write(path) as temporary_path:
                    sample_path = SAMPLES_DIRECTORY / path.name
                    (shutil.copytree if sample_path.is_dir() else shutil.copyfile)(sample_path, temporary_path)
        if new_paths:
            with atomic_write(manifest_path) as temporary_path:
                temporary_path.write_bytes(b"\n".join([*installed_paths, *map(os.fsencode, new_paths)]))
    except OSError as error:
        logging.warning("Easel's sample inputs could not be copied from %s: %s", SAMPLES_DIRECTORY, error)
