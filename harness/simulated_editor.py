"""A simulated instruction model for the thumbnails, since no test model can follow an instruction."""

import torch

from ..imaging.core.geometry import Size
from .synthetic_edits import simulate_editor_output


def recolor_red_to_blue(image: torch.Tensor) -> torch.Tensor:
    red, green, blue = image.split(1, -1)
    redness = (6 * (red - 1.9 * torch.maximum(green, blue))).clamp(0, 1)
    return torch.lerp(image, torch.cat([blue, (green + 0.4 * red).clamp(max=1), red], -1), redness)


def add_shadow(image: torch.Tensor, subject_alpha: torch.Tensor) -> torch.Tensor:
    """Add a soft elliptical shadow below `subject_alpha` [H, W], offset slightly to the right."""
    size, (rows, columns) = Size.from_image(image), (subject_alpha > 0.5).nonzero().T.float()
    width = columns.max() - columns.min()
    y = (torch.arange(size.height)[:, None] - rows.max() + 0.2 * width) / (0.36 * width)
    x = (torch.arange(size.width) - columns.mean() - 0.1 * width) / (0.6 * width)
    return image * (1 - 0.7 * (-((x**2 + y**2) ** 3)).exp() * (1 - subject_alpha))[..., None]


def simulate_edit(image: torch.Tensor, subject_alpha: torch.Tensor | None) -> torch.Tensor:
    """Add a shadow, or recolor if `subject_alpha` is None; then add a real editor's zoom, shift and color cast."""
    return simulate_editor_output(
        recolor_red_to_blue(image) if subject_alpha is None else add_shadow(image, subject_alpha),
        Size.from_image(image),
    )
