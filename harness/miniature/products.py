"""Held-out subjects for outpainting, and programmatic metrics for the results."""

import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage

from .edits import classify_colors, dilate_region
from .examples import get_subject_mask
from .render import render_scene
from .scenes import FIRST_HELD_OUT_SEED, FLOOR_COLORS, SOLID_COLORS, Scene, sample_camera, sample_scene

MIN_PATTERN_CONTRAST = 0.012


@dataclass(frozen=True)
class Product:
    """A cutout, its position on the canvas, and the scene whose caption is the prompt."""

    cutout_rgba: torch.Tensor
    position: dict[str, float]
    scene: Scene

    def segment_subject(self, result: torch.Tensor, seed_mask: torch.Tensor) -> torch.Tensor:
        """Return the connected components of the subject's color in `result` that overlap `seed_mask`."""
        same_color_mask = (
            classify_colors(result) == list(SOLID_COLORS).index(self.scene.solids[0].color_name)
        ) | seed_mask
        labels, _ = ndimage.label(same_color_mask.numpy())
        return torch.from_numpy(np.isin(labels, labels[seed_mask.numpy()]))

    def score_prompt_adherence(self, result: torch.Tensor) -> float:
        """Return 0.5 for the prompted floor color, plus 0.5 if the floor is plain or patterned as prompted."""
        floor_mask = ~dilate_region(classify_colors(result) >= 0, 4)
        if not floor_mask.any():
            return 0.0
        color_index = (
            (torch.tensor(list(FLOOR_COLORS.values())) - result[floor_mask].median(0).values).norm(dim=1).argmin()
        )
        contrast = compute_gradient_magnitude(result)[floor_mask] / result[floor_mask].mean(-1)
        is_patterned = contrast.quantile(0.75) > MIN_PATTERN_CONTRAST
        expected_floor = self.scene.floor
        assert expected_floor is not None  # product scenes always have a floor
        return (
            int(list(FLOOR_COLORS)[color_index] == expected_floor.color_name)
            + int(is_patterned == (expected_floor.pattern != "plain"))
        ) / 2


def compute_gradient_magnitude(image: torch.Tensor) -> torch.Tensor:
    return torch.stack(torch.gradient(image.mean(-1))).norm(dim=0)


def measure_background_detail(result: torch.Tensor, subject: torch.Tensor) -> float:
    """Return the mean brightness gradient in 8-bit levels per pixel, more than 4 px from the `subject` mask."""
    return float(255 * compute_gradient_magnitude(result)[~dilate_region(subject, 4)].mean().nan_to_num())


def make_held_out_product(index: int) -> Product:
    rng = random.Random(f"product {FIRST_HELD_OUT_SEED + index}")
    scene = sample_scene(rng)
    image, labels = render_scene(replace(scene, solids=scene.solids[:1], knob=None), sample_camera(rng))
    position = {"scale": rng.uniform(0.2, 0.4), "x": rng.uniform(0.2, 0.8), "y": rng.uniform(0.2, 0.8)}
    return Product(torch.cat([image, get_subject_mask(labels)[..., None]], -1)[None], position, scene)


def make_training_example(seed: int) -> tuple[torch.Tensor, torch.Tensor, str]:
    """Return (image, subject mask, caption). The mask covers the whole subject, so its expansion is zero."""
    rng = random.Random(f"product {seed}")
    scene = sample_scene(rng)
    image, labels = render_scene(scene, sample_camera(rng))
    return image, get_subject_mask(labels).float(), scene.caption


def render_product_and_floor(index: int, side_length: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, str]:
    """Return (RGBA cutout, empty floor, ground-truth composite, caption), each image `side_length` pixels square."""
    rng = random.Random(f"product {FIRST_HELD_OUT_SEED + index}")
    scene, camera = sample_scene(rng), sample_camera(rng)
    image, labels = render_scene(replace(scene, solids=scene.solids[:1], knob=None), camera, side_length, side_length)
    floor, _ = render_scene(replace(scene, solids=(), knob=None), camera, side_length, side_length)
    return torch.cat([image, get_subject_mask(labels)[..., None]], -1), floor, image, scene.caption
