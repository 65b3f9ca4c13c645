"""Render the README's before/after figures at default settings. The clip's needs a video's path as the argument."""

import sys
from pathlib import Path

import torch

from ..nodes.fill.aligned import AlignedFill
from ..nodes.fill.video import ClipFill
from .calls import call_node
from .images import draw_contact_sheet, open_image, to_pil_image, to_tensor
from .real_footage import OverlaidClip, draw_overlay_masks, read_clip
from .server import ROOT

SHEET_HEIGHT = 360


def load_sample(name: str, mode: str = "RGB") -> torch.Tensor:
    return to_tensor(open_image(ROOT / "samples" / f"easel-{name}").convert(mode))[None]


def save_figure(name: str, images: dict[str, torch.Tensor]) -> None:
    sheet = draw_contact_sheet({caption: [to_pil_image(pixels)] for caption, pixels in images.items()}, SHEET_HEIGHT)
    sheet.save(ROOT / "docs" / "pictures" / f"{name}.jpg", quality=90, subsampling=0)


def render_photo_figure() -> None:
    image, alpha = load_sample("rocket.png", "RGBA").split(3, -1)
    filled = call_node(AlignedFill, target=image, mask=1 - alpha[..., 0])[0]
    save_figure("photo", {"Before": image[0], "After, from this photo alone": filled[0]})


def render_clip_figure(video_path: Path) -> None:
    masks = draw_overlay_masks("text") | draw_overlay_masks("logo")
    inputs = OverlaidClip(read_clip(video_path), masks).build_inputs()
    filled, middle_index = call_node(ClipFill, **inputs)[0], len(masks) // 2
    save_figure("clip", {"Before": inputs["frames"][middle_index], "After": filled[middle_index]})


if __name__ == "__main__":
    render_photo_figure()
    if len(sys.argv) > 1:
        render_clip_figure(Path(sys.argv[1]))
