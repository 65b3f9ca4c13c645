"""Lookup and hashing of the files in ComfyUI's model directories."""

from pathlib import Path

import folder_paths

from ..training.dataset_index import hash_file_contents


def get_model_path(directory_name: str, filename: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(directory_name, filename))


def compute_model_digest(directory_name: str, filename: str | None) -> str | None:
    """Return a content hash for `fingerprint_inputs`, so that replacing the file reruns the node, or None if absent."""
    path = folder_paths.get_full_path(directory_name, filename) if filename else None
    return hash_file_contents(Path(path)) if path else None
