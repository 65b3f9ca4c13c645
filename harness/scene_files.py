"""Reading the scene directories that `make verify` takes."""

from pathlib import Path

import torch

from .images import open_image, to_tensor

SceneImages = tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
SCENE_LAYOUT_HELP = (
    "Each scene is a directory with target.png, mask.png (white is the hole) and one or more reference*.png."
)


def read_scene(directory: Path) -> SceneImages:
    """Return the target [1, H, W, 3], the binary mask [1, H, W] and the references in `directory`."""

    def read_images(prefix: str) -> list[torch.Tensor]:
        files = [
            path
            for path in sorted(directory.iterdir())
            if path.name.lower().startswith(prefix) and path.suffix.lower() in IMAGE_SUFFIXES
        ]
        if not files or (len(files) > 1 and prefix != "reference"):
            raise ValueError(f"{directory} has {len(files)} images named {prefix}*. {SCENE_LAYOUT_HELP}")
        return [to_tensor(open_image(file).convert("RGB"))[None] for file in files]

    return read_images("target")[0], (read_images("mask")[0][..., 0] > 0).float(), read_images("reference")


def read_scenes(directory: Path) -> list[SceneImages]:
    """Read each subdirectory of `directory` as a scene, or `directory` itself if it has none."""
    if not directory.is_dir():
        raise ValueError(f"PICTURES={directory} is not a directory. {SCENE_LAYOUT_HELP}")
    subdirectories = [
        path for path in sorted(directory.iterdir()) if path.is_dir() and not path.name.startswith((".", "__"))
    ]
    return [read_scene(subdirectory) for subdirectory in subdirectories or [directory]]
