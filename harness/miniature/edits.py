"""Held-out edits of the miniature's scenes, and programmatic metrics for them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.nn import functional

from .render import PANEL_SIZE, render_scene
from .scenes import FIRST_HELD_OUT_SEED, SHAPES, SOLID_COLORS, Camera, Scene, Solid, sample_camera, sample_scene

MIN_SOLID_SATURATION = 0.45  # separates all floor colors from all solid colors
SUBJECT_MARGIN_PIXELS = 8  # around the source and edited subjects; excluded from the background


def replace_subject(scene: Scene, subject: Solid) -> Scene:
    return replace(scene, solids=(subject, *scene.solids[1:]))


def dilate_region(region: torch.Tensor, radius: int) -> torch.Tensor:
    return functional.max_pool2d(region[None].float(), 2 * radius + 1, 1, radius)[0] > 0


def classify_colors(image: torch.Tensor) -> torch.Tensor:
    """Return each pixel's index [H, W] in `SOLID_COLORS`, or -1 where its saturation is too low."""
    max_channel, min_channel = image.amax(-1), image.amin(-1)
    palette = functional.normalize(torch.tensor(list(SOLID_COLORS.values())), dim=-1)
    return torch.where(
        max_channel - min_channel > MIN_SOLID_SATURATION * max_channel, (image @ palette.T).argmax(-1), -1
    )


def compute_centered_iou(region: torch.Tensor, template: torch.Tensor) -> float:
    shift = (region.nonzero().float().mean(0) - template.nonzero().float().mean(0)).round().int().tolist()
    template = template.roll(shift, (0, 1))
    return float((region & template).sum() / (region | template).sum())


@dataclass(frozen=True)
class EditCase:
    scene: Scene
    edited_scene: Scene
    camera: Camera

    @cached_property
    def views(self) -> tuple[tuple[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
        return render_scene(self.scene, self.camera), render_scene(self.edited_scene, self.camera)

    @property
    def source_image(self) -> torch.Tensor:
        return self.views[0][0]

    @property
    def is_shape_edit(self) -> bool:
        return self.scene.solids[0].shape != self.edited_scene.solids[0].shape

    @cached_property
    def background(self) -> torch.Tensor:
        return ~dilate_region((self.views[0][1] == 1) | (self.views[1][1] == 1), SUBJECT_MARGIN_PIXELS)

    @cached_property
    def shape_templates(self) -> list[tuple[str, torch.Tensor]]:
        """(shape, mask) for each shape at the subject's position, over a range of sizes and yaw angles."""
        subject = self.scene.solids[0]
        solids = [
            replace(subject, shape=shape, size=subject.size * scale, yaw_angle=yaw_angle)
            for shape in SHAPES
            for scale in (0.7, 0.8, 0.9, 1.0, 1.12, 1.25)
            for yaw_angle in (
                (subject.yaw_angle, subject.yaw_angle + 0.52, subject.yaw_angle + 1.05) if shape == "cube" else (0,)
            )
        ]
        return [
            (solid.shape, render_scene(replace_subject(self.scene, solid), self.camera)[1] == 1) for solid in solids
        ]

    def compute_subject_iou(self, result: torch.Tensor) -> float:
        """Return the IoU between the pixels of `result` in the requested color and the edited subject's mask."""
        predicted_mask, expected_mask = (
            classify_colors(result) == list(SOLID_COLORS).index(self.edited_scene.solids[0].color_name),
            self.views[1][1] == 1,
        )
        return float((predicted_mask & expected_mask).sum() / (predicted_mask | expected_mask).sum())

    def is_edit_applied(self, result: torch.Tensor) -> bool:
        """Return whether `result` shows the subject in the requested color and, for a shape edit, shape."""
        expected_solid, color_indices = self.edited_scene.solids[0], classify_colors(result)
        other_solids_mask = self.views[0][1] > 1
        solid_mask = (color_indices >= 0) & ~self.background & ~other_solids_mask
        region = solid_mask & (color_indices == list(SOLID_COLORS).index(expected_solid.color_name))
        if region.sum() < max(0.8 * solid_mask.sum(), 0.5 * (self.views[1][1] == 1).sum()):
            return False
        if not self.is_shape_edit:
            return True
        return (
            max(self.shape_templates, key=lambda template: compute_centered_iou(region, template[1]))[0]
            == expected_solid.shape
        )


def make_held_out_edit(index: int) -> EditCase:
    """Return a color edit for an even `index`, and a shape edit for an odd one."""
    rng = random.Random(f"edit {FIRST_HELD_OUT_SEED + index}")
    scene, camera = replace(sample_scene(rng), knob=None), sample_camera(rng)
    if index % 2:
        shape = rng.choice([shape for shape in SHAPES if shape != scene.solids[0].shape])
        return EditCase(scene, replace_subject(scene, replace(scene.solids[0], shape=shape)), camera)
    color = rng.choice([color for color in SOLID_COLORS if all(color != solid.color_name for solid in scene.solids)])
    return EditCase(
        scene, replace_subject(scene, replace(scene.solids[0], color_name=color, rgb=SOLID_COLORS[color])), camera
    )


def render_panning_video(case: EditCase, frame_count: int, pixels_per_frame: int = 3) -> tuple[torch.Tensor, list[int]]:
    """Return (frames, leftward shift in pixels between consecutive frames). A long video pans back and forth."""
    max_offset = 8 * pixels_per_frame
    wide_image, _ = render_scene(case.scene, case.camera, PANEL_SIZE, PANEL_SIZE + 2 * max_offset)
    left_offsets = (
        (torch.arange(frame_count) * pixels_per_frame - 2 * max_offset)
        .remainder(4 * max_offset)
        .sub(2 * max_offset)
        .abs()
    )
    return torch.stack([wide_image[:, left : left + PANEL_SIZE] for left in left_offsets]), left_offsets.diff().tolist()


def compute_flicker(frames: torch.Tensor, shifts: Sequence[int]) -> float:
    """Return the mean squared error between consecutive `frames`, motion-compensated by `shifts` in pixels."""
    errors = [
        (current_frame.roll(-shift, 1) - next_frame)[:, abs(shift) : -abs(shift)].square().mean()
        for current_frame, next_frame, shift in zip(frames[:-1], frames[1:], shifts, strict=True)
    ]
    return float(torch.stack(errors).mean())
