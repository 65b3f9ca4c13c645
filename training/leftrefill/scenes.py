"""Scene discovery. Each subdirectory that contains images is a scene, and so is each top-level image."""

from dataclasses import dataclass
from pathlib import Path

from ...samplers.leftrefill.poses import Pose
from ..dataset_index import (
    IMAGE_SUFFIXES,
    ImageEntry,
    format_skipped_files,
    list_directory,
    normalize_name,
    walk_directories,
)
from .cameras import read_cameras

MAX_SCENE_COUNT = 10_000_000
type Scene = Path | ImageEntry
"""A top-level image, or a directory, which is listed whenever it is sampled so that millions fit in memory."""


@dataclass(frozen=True)
class SceneView:
    image_path: Path
    mask_path: Path | None
    pose: Pose | None


def get_scene_path(scene: Scene) -> Path:
    return scene if isinstance(scene, Path) else scene.image_path


def find_scenes(directory: Path, has_poses: bool) -> tuple[list[Scene], list[str]]:
    """Return (the sorted scenes under `directory`, report lines on the used and skipped files)."""
    scenes: list[Scene] = []
    skipped, image_count, mask_count = [], 0, 0
    for listing in walk_directories(directory):
        if listing.directory == directory:
            scenes += listing.entries
        elif listing.entries:
            scenes.append(listing.directory)
        elif not listing.subdirectories:
            skipped.append(("a folder without pictures", listing.directory))
        mask_paths = [entry.masks[-1].path for entry in listing.entries if entry.masks[-1].path]
        cameras_path = listing.cameras_path if has_poses and listing.entries else None
        skipped += listing.list_unused_files(
            [*(entry.image_path for entry in listing.entries), *mask_paths, cameras_path]
        )
        image_count, mask_count = image_count + len(listing.entries), mask_count + len(mask_paths)
    if not 0 < len(scenes) <= MAX_SCENE_COUNT:
        raise ValueError(
            f"The directory `{directory.name}` has {len(scenes)} scenes. Provide 1 to {MAX_SCENE_COUNT:,} "
            f"subdirectories of images ({', '.join(IMAGE_SUFFIXES)}), or top-level images."
        )
    scenes.sort(key=lambda scene: [normalize_name(part) for part in get_scene_path(scene).parts])
    return scenes, [
        f"Used {len(scenes)} scenes: {image_count} pictures, {mask_count} masks.",
        *format_skipped_files(directory, skipped),
    ]


def read_scene(scene: Scene, has_poses: bool) -> list[SceneView]:
    """List the views of `scene`, each with its last mask and, if `has_poses`, its pose from cameras.csv."""
    if isinstance(scene, Path):
        listing = list_directory(scene)
        entries, cameras_path = listing.entries, listing.cameras_path
    else:
        entries, cameras_path = [scene], None
    poses = read_cameras(cameras_path, [entry.image_path for entry in entries]) if has_poses and cameras_path else {}
    return [SceneView(image_path, masks[-1].path, poses.get(image_path)) for image_path, masks, _ in entries]
