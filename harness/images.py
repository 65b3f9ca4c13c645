"""Sample images, image conversion and contact sheets."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..imaging.core.geometry import Box, Size
from ..imaging.core.resize import resize_tensor
from .server import ROOT

SHEET_GAP_PIXELS = 8
CAPTION_HEIGHT_PIXELS = 30


def load_stereo_motorcycle() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (target, mask, reference) from scikit-image's Middlebury 2014 pair, with the fuel tank masked."""
    left, right = (torch.from_numpy(view)[None] / 255 for view in skimage.data.stereo_motorcycle()[:2])
    mask = torch.zeros(left.shape[:3])
    mask[:, 155:255, 335:480] = 1
    return left, mask, right


def scale_and_crop_to_latent_grid(images: torch.Tensor, factor: float, downscale_factor: int) -> torch.Tensor:
    """Scale `images` by `factor` as Upscale Image By does, and crop them as VAE Encode does."""
    size = Size(*(round(side_length * factor) for side_length in Size.from_image(images)))
    crop_box = Box.from_vae_crop(size, downscale_factor)
    return torch.stack([resize_tensor(image, size)[crop_box.slices] for image in images])


def to_pil_image(pixels: torch.Tensor) -> Image.Image:
    return Image.fromarray((pixels.float().clamp(0, 1) * 255).round().byte().numpy())


def open_image(path: Path) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(path))


def to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)) / 255


def draw_contact_sheet(columns: Mapping[str, Sequence[Image.Image]], height: int, footer: str = "") -> Image.Image:
    """Draw `columns` (caption: images) side by side, with each image scaled to `height` pixels."""
    scaled = [
        [ImageOps.contain(image.convert("RGB"), (8 * height, height)) for image in column]
        for column in columns.values()
    ]
    widths = [max(image.width for image in column) + SHEET_GAP_PIXELS for column in scaled]
    bottom = CAPTION_HEIGHT_PIXELS + len(scaled[0]) * (height + SHEET_GAP_PIXELS)
    sheet = Image.new("RGB", (sum(widths) + SHEET_GAP_PIXELS, bottom + CAPTION_HEIGHT_PIXELS * bool(footer)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for index, (caption, column) in enumerate(zip(columns, scaled, strict=True)):
        left = SHEET_GAP_PIXELS + sum(widths[:index])
        draw.text((left, 6), caption, "black", font)
        for row_index, image in enumerate(column):
            sheet.paste(image, (left, CAPTION_HEIGHT_PIXELS + row_index * (height + SHEET_GAP_PIXELS)))
    draw.text((SHEET_GAP_PIXELS, bottom), footer, "dimgray", font)
    return sheet


def save_contact_sheet(name: str, columns: Mapping[str, Sequence[torch.Tensor]], footer: str) -> None:
    """Write output/<name>.png, with each image upscaled to 160 px by nearest-neighbor interpolation."""
    images = {
        caption: [to_pil_image(pixels).resize((160, 160), Image.Resampling.NEAREST) for pixels in column]
        for caption, column in columns.items()
    }
    (ROOT / "output").mkdir(exist_ok=True)
    draw_contact_sheet(images, 160, footer).save(ROOT / "output" / f"{name}.png")
