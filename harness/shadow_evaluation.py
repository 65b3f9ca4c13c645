"""Simulated models that output a ray-cast product's true shadow at their own resolution, and metrics for the result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..imaging.core.filters import gaussian_blur
from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_tensor
from ..imaging.photometric.references import MIN_OPAQUE_ALPHA
from ..nodes.shadow_transfer import PlaceOnPhoto, RestorePhoto
from .calls import call_node
from .miniature.studio import ProductRender
from .synthetic_edits import simulate_editor_output

MIN_VISIBLE_CHANGE = 0.02  # illumination change in any channel, on a scale of 0 to 1


def quantize_to_8_bits(image: torch.Tensor) -> torch.Tensor:
    return (255 * image.clamp(0, 1)).round() / 255


def apply_high_pass(image: torch.Tensor, sigma: float = 1.5) -> torch.Tensor:
    return image - torch.from_numpy(gaussian_blur(image.contiguous().numpy(), sigma))


def compute_detail_retention(result: torch.Tensor, ground_truth: torch.Tensor, mask: torch.Tensor) -> float:
    """Return the projection of `result`'s high-pass band onto `ground_truth`'s within `mask`; 1 is full retention.

    Detail that is uncorrelated with the ground truth contributes nothing, however sharp it is.
    """
    result_detail, expected_detail = apply_high_pass(result)[mask], apply_high_pass(ground_truth)[mask]
    return float((result_detail * expected_detail).sum() / expected_detail.square().sum())


@dataclass(frozen=True, eq=False)
class ShadowTrial:
    """A product's cutout, placed on its background at the size and position at which it was rendered."""

    shot: ProductRender
    panel_size: int = 512

    @cached_property
    def place_on_photo_outputs(self) -> Any:
        visible_pixels = (self.shot.cutout_rgba[..., 3] > 1 - MIN_OPAQUE_ALPHA).nonzero()
        top_left, size = visible_pixels.amin(0), visible_pixels.amax(0) + 1 - visible_pixels.amin(0)
        y, x = (top_left / (torch.tensor(Size.from_image(self.shot.background)) - size)).tolist()
        images = {"image": self.shot.cutout_rgba[None], "background": self.shot.background[None]}
        return call_node(PlaceOnPhoto, **images, scale=0, x=x, y=y, panel_size=self.panel_size)

    @property
    def staging(self) -> Any:
        return self.place_on_photo_outputs[2][0]

    def simulate_model_output(self, floor: torch.Tensor | None, relit: bool = False) -> torch.Tensor:
        """Return the panel that an ideal model would output: the crop of the product composited on `floor`."""
        assert floor is not None
        crop = self.shot.composite_product(floor, relit)[self.staging.placement.source_box.slices]
        return quantize_to_8_bits(torch.from_numpy(self.staging.resize_to_panel(crop.numpy())))

    def composite_in_mask(self, model_output: torch.Tensor) -> torch.Tensor:
        return torch.lerp(self.place_on_photo_outputs[0][0], model_output, self.place_on_photo_outputs[1][0, ..., None])

    def run_restore_photo(self, model_output: torch.Tensor, **settings: float) -> Any:
        return [
            output[0]
            for output in call_node(
                RestorePhoto, image=model_output[None], staging=self.place_on_photo_outputs[2], **settings
            )
        ]

    def paste_upscaled_output(self, model_output: torch.Tensor) -> torch.Tensor:
        """Return the baseline result: `model_output` upscaled and pasted into the background."""
        placement, image = self.staging.placement, self.shot.background.clone()
        visible = resize_tensor(model_output, placement.panel_size)[placement.destination_box.slices]
        image[placement.source_box.slices] = resize_tensor(visible, placement.source_box.size).clamp(0, 1)
        return image

    @cached_property
    def changed_floor_mask(self) -> torch.Tensor:
        """The floor pixels [H, W] whose illumination the product changes, at any distance from it."""
        return ((self.shot.floor - self.shot.background).abs().amax(-1) > MIN_VISIBLE_CHANGE) & (
            self.shot.cutout_rgba[..., 3] == 0
        )

    def score_shadow(self, image: torch.Tensor) -> tuple[float, float]:
        """Return (PSNR in dB, detail retention) of `image` within `changed_floor_mask`."""
        rows, columns = (slice(axis.min(), axis.max() + 1) for axis in self.changed_floor_mask.nonzero().T)
        mask, ground_truth = self.changed_floor_mask[rows, columns], self.shot.floor[rows, columns]
        # Exclude the product's edges from the floor's detail.
        result = torch.where(self.shot.cutout_rgba[rows, columns, 3:] > 0, ground_truth, image[rows, columns])
        psnr = float(-10 * (result - ground_truth)[mask].square().mean().log10())
        return psnr, compute_detail_retention(result, ground_truth, mask)


def add_color_cast(image: torch.Tensor) -> torch.Tensor:
    """Add a warm cast and raise the black level: about three times an instruction model's typical color shift."""
    return quantize_to_8_bits(image * torch.tensor([1.0, 0.88, 0.72]) + 0.04)


type SimulatedModel = Callable[[ShadowTrial], torch.Tensor]
SIMULATED_MODELS: dict[str, SimulatedModel] = {
    "Perfect": lambda trial: trial.simulate_model_output(trial.shot.floor),
    "Tints the whole crop": lambda trial: add_color_cast(trial.simulate_model_output(trial.shot.floor)),
    "Zooms, shifts and tints it": lambda trial: simulate_editor_output(
        trial.simulate_model_output(trial.shot.floor),
        Size(*(side_length * 5 // 4 for side_length in trial.staging.placement.panel_size)),
    ),
    "Paints another floor in the mask, 4% darker": lambda trial: trial.composite_in_mask(
        0.96 * trial.simulate_model_output(trial.shot.other_floor)
    ),
    "Paints another floor all over, tinted": lambda trial: add_color_cast(
        trial.simulate_model_output(trial.shot.other_floor)
    ),
}
