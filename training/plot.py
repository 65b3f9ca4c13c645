"""The loss curve as an image."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

WIDTH, HEIGHT, MARGIN = 640, 360, 56  # pixels


def plot_losses(losses: list[float]) -> Image.Image:
    """Plot the per-step `losses` in gray and their moving average in blue, on a log scale."""
    values = np.maximum(losses, 1e-12)
    min_loss, max_loss = values.min(), max(values.max(), 1.01 * values.min())
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    right, top, bottom = WIDTH - MARGIN / 2, MARGIN / 2, HEIGHT - MARGIN
    xs = np.linspace(MARGIN, right, len(values))
    moving_average = ndimage.uniform_filter1d(values, 1 + len(values) // 20)
    for curve, color, line_width in ((values, "lightgray", 1), (moving_average, "royalblue", 2)):
        ys = np.interp(np.log(curve), np.log([min_loss, max_loss]), [bottom, top])
        draw.line(np.stack([xs, ys], 1).ravel().tolist(), color, line_width)
    draw.rectangle((MARGIN, top, right, bottom), outline="black")
    for value, y in ((max_loss, top), (min_loss, bottom)):
        draw.text((MARGIN - 6, y), f"{value:.3g}", "black", font, anchor="rm")
    draw.text((WIDTH / 2, bottom + MARGIN / 2), f"Loss over {len(values)} steps", "black", font, anchor="mm")
    return image


def plot_losses_to_tensor(losses: list[float]) -> torch.Tensor:
    """Return the plot as an IMAGE [1, HEIGHT, WIDTH, 3] in [0, 1]."""
    return torch.from_numpy(np.array(plot_losses(losses)))[None] / 255
