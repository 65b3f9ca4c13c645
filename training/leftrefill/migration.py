"""Easel 0.3's dataset fingerprint, which hashed file names, sizes and modification times instead of contents."""

import re

from ..dataset_index import list_directory, normalize_name
from ..fingerprint import hash_values
from .scenes import get_scene_path
from .tasks import LEFT_TO_RIGHT, SceneDataset


def compute_legacy_fingerprint(dataset: SceneDataset) -> str | None:
    """Return the fingerprint, or None if 0.3 ordered a scene differently: that checkpoint learned the reverse task."""
    digest = hash_values(dataset.task, dataset.views, dataset.panel_size)
    for scene in dataset.scenes:
        views, scene_path = dataset.list_views(scene), get_scene_path(scene)
        image_paths = [view.image_path for view in views]
        legacy_order = sorted(
            image_paths,
            key=lambda path: ("after" in re.findall("[a-z]+", path.stem.lower()), normalize_name(path.name)),
        )
        if dataset.task == LEFT_TO_RIGHT and image_paths != legacy_order:
            return None
        files = (
            list_directory(scene_path).files if scene_path.is_dir() else filter(None, (scene_path, views[0].mask_path))
        )
        stats = [(file.name, file.stat()) for file in files if file.suffix.lower() != ".txt"]
        digest = hash_values(digest, scene_path.name, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])
    return digest
