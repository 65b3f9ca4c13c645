"""LeftRefill's training tasks, and sampling their examples from scenes."""

import random
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...imaging.core.geometry import Size
from ...imaging.core.opencv import cv2
from ...imaging.core.placement import PANEL_SIZE_MULTIPLE
from ...imaging.core.progress import track_progress
from ...imaging.core.resize import resize_tensor
from ...imaging.photometric.references import MAX_REFERENCES
from ...samplers.leftrefill.panels import (
    center_crop_square,
    composite_over_white,
    concatenate_panels,
    detect_foreground,
    letterbox_on_white,
)
from ...samplers.leftrefill.poses import sample_random_walk
from ...samplers.leftrefill.random_masks import generate_matching_mask, generate_object_mask, generate_stroke_mask
from ..dataset_index import CAMERAS_FILENAME, hash_file_contents
from ..fingerprint import hash_values
from ..images import TrainingImage
from .ordering import is_order_alphabetical, sort_image_paths
from .scenes import Scene, SceneView, find_scenes, get_scene_path, read_scene

FILL, LEFT_TO_RIGHT, NOVEL_VIEWS = "fill", "left to right", "novel views"
TASK_DESCRIPTIONS = {
    FILL: "two photos of one place side by side, the right one completed from the left one",
    LEFT_TO_RIGHT: "two pictures side by side, the right one made from the left one",
    NOVEL_VIEWS: "two views of one object on white, the right one seen from another angle",
}
MATCHING_MASK_PROBABILITY = 0.25  # the authors' value
FULL_MASK_PROBABILITY = 0.5  # of masking the entire target, in the tasks that generate all of it
MAX_CORNER_SHIFT_FRACTION = 0.2  # inward, as a fraction of the side length


@dataclass(frozen=True, eq=False)
class CanvasExample:
    """N canvases of [reference | target], with panels of S pixels a side."""

    canvases: torch.Tensor  # [N, S, 2S, 3]
    masks: torch.Tensor  # [N, S, 2S], where 1 means inpaint
    pose_changes: torch.Tensor | None = None  # [N, 4], from each reference to its target


class SceneSummary(NamedTuple):
    """The properties of a scene that are needed before training starts."""

    content_digest: str  # independent of the files' location and modification time
    max_pose_differences: list[float]  # in azimuth, elevation and distance
    alphabetical_order: str  # the image names if only their spelling ordered them, and otherwise empty


@dataclass(frozen=True, eq=False)
class SceneDataset:
    """The scenes under `directory`.

    `views` is the reference count (for `fill`, its maximum), or the sequence length for `novel views`.
    """

    directory: Path
    task: str
    views: int
    panel_size: int

    def __post_init__(self) -> None:
        if self.panel_size <= 0 or self.panel_size % PANEL_SIZE_MULTIPLE or not 0 < self.views <= MAX_REFERENCES:
            raise ValueError(
                f"`panel_size`={self.panel_size} must be a positive multiple of {PANEL_SIZE_MULTIPLE}, "
                f"and `views`={self.views} must be between 1 and {MAX_REFERENCES}."
            )

    @cached_property
    def listing(self) -> tuple[list[Scene], list[str]]:
        """(scenes, report lines on the used and skipped files)."""
        return find_scenes(self.directory, self.task == NOVEL_VIEWS)

    @property
    def scenes(self) -> list[Scene]:
        return self.listing[0]

    def list_views(self, scene: Scene) -> list[SceneView]:
        views = {view.image_path: view for view in read_scene(scene, self.task == NOVEL_VIEWS)}
        return [views[path] for path in (sort_image_paths(list(views)) if self.task == LEFT_TO_RIGHT else views)]

    def summarize_scene(self, scene: Scene) -> SceneSummary:
        """Return the summary of `scene`. Raise ValueError if its image count or poses are invalid for the task."""
        views, name = self.list_views(scene), get_scene_path(scene).relative_to(self.directory).as_posix()
        required_count = {FILL: 1, LEFT_TO_RIGHT: self.views + 1, NOVEL_VIEWS: 2}[self.task]
        if len(views) < required_count or (self.task == LEFT_TO_RIGHT and len(views) > required_count):
            raise ValueError(
                f"The scene `{name}` has {len(views)} images, and this `{self.task}` task needs {required_count}. "
                "Give each scene a subdirectory with that many, or remove it."
            )
        image_paths, poses = [view.image_path for view in views], {view.pose for view in views if view.pose}
        if self.task == NOVEL_VIEWS:
            if unposed_name := next((view.image_path.name for view in views if view.pose is None), None):
                raise ValueError(
                    f"{name}/{unposed_name} has no pose. Add the line "
                    f"`{unposed_name}, azimuth, elevation, distance` to {name}/{CAMERAS_FILENAME}."
                )
            if len(poses) < 2:
                raise ValueError(f"Every image in {name}/{CAMERAS_FILENAME} has the same pose. Give distinct poses.")
        differences = [first.compute_absolute_differences(second) for first, second in combinations(poses, 2)]
        is_alphabetical = self.task == LEFT_TO_RIGHT and is_order_alphabetical(image_paths)
        contents = [
            (hash_file_contents(view.image_path), view.mask_path and hash_file_contents(view.mask_path), view.pose)
            for view in track_progress(views)
        ]
        return SceneSummary(
            hash_values(contents),
            [max(component) for component in zip(*differences, strict=True)],
            f"{name}/{' then '.join(path.name for path in image_paths)}" if is_alphabetical else "",
        )

    def validate_scene_images(self, scene: Scene) -> None:
        for view in track_progress(self.list_views(scene)):
            self.load_panel(view)

    def sample_canvas_count(self, rng: random.Random) -> int:
        """Vary the count for `fill`, which must handle fewer references. A causal sequence includes its prefixes."""
        return rng.randint(1, self.views) if self.task == FILL else self.views

    def sample_example(self, rng: random.Random, canvas_count: int) -> CanvasExample:
        """Sample an example from a random scene. Perspective warps of the target replace any missing references."""
        views = self.list_views(rng.choice(self.scenes))
        if self.task == NOVEL_VIEWS:
            return self.sample_sequence(rng, views, canvas_count)
        selected = views if self.task == LEFT_TO_RIGHT else rng.sample(views, min(canvas_count + 1, len(views)))
        *loaded_references, (target, subject_mask) = map(self.load_panel, selected)
        references = [panel for panel, _ in loaded_references]
        references += [apply_random_perspective(rng, target) for _ in range(canvas_count - len(references))]
        mask = self.sample_inpaint_mask(rng, target, subject_mask, references[0])
        repeated = target.expand(canvas_count, -1, -1, -1), mask.expand(canvas_count, -1, -1)
        return CanvasExample(*concatenate_panels(torch.stack(references), *repeated))

    def sample_sequence(self, rng: random.Random, views: list[SceneView], canvas_count: int) -> CanvasExample:
        """Sample a random walk over `views`, in which each canvas's reference is the previous canvas's target."""
        views_by_pose = {view.pose: view for view in views if view.pose is not None}
        poses = sample_random_walk(rng, list(views_by_pose), canvas_count + 1)
        panels, subject_masks = map(
            torch.stack, zip(*(self.load_panel(views_by_pose[pose]) for pose in poses), strict=True)
        )
        masks = torch.stack(
            [self.sample_inpaint_mask(rng, panels[i + 1], subject_masks[i + 1], panels[i]) for i in range(canvas_count)]
        )
        pose_changes = torch.tensor([pose.encode_relative_pose(previous) for previous, pose in pairwise(poses)])
        return CanvasExample(*concatenate_panels(panels[:-1], panels[1:], masks), pose_changes)

    def load_panel(self, view: SceneView) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (panel [S, S, 3], boolean subject mask [S, S]) of `view`, where S is `panel_size`."""
        name = view.image_path.relative_to(self.directory).as_posix()
        image, alpha = TrainingImage(name, view.image_path, view.mask_path, "").load_pixels(self.panel_size)
        if alpha is not None:
            alpha = resize_tensor(alpha[..., None], Size.from_image(image), "bilinear")[..., 0]
        if self.task == NOVEL_VIEWS:
            panel = letterbox_on_white(composite_over_white(image, alpha), self.panel_size)
            return panel, detect_foreground(panel)
        panel = center_crop_square(composite_over_white(image, None if view.mask_path else alpha), self.panel_size)
        if alpha is None:
            return panel, torch.zeros(panel.shape[:2], dtype=torch.bool)
        return panel, center_crop_square(alpha[..., None], self.panel_size)[..., 0] > 0.5

    def sample_inpaint_mask(
        self, rng: random.Random, target: torch.Tensor, subject_mask: torch.Tensor, reference: torch.Tensor
    ) -> torch.Tensor:
        """Sample a full, matching-based or object mask [S, S] for `target`, with random strokes as the fallback."""
        mask = None
        if self.task != FILL and rng.random() < FULL_MASK_PROBABILITY:
            return torch.ones(subject_mask.shape)
        if self.task == FILL and rng.random() < MATCHING_MASK_PROBABILITY:
            mask = generate_matching_mask(rng, target, reference)
        elif self.task == NOVEL_VIEWS or rng.random() < 0.5:
            mask = generate_object_mask(rng, subject_mask)
        return generate_stroke_mask(rng, self.panel_size) if mask is None else mask


def apply_random_perspective(rng: random.Random, panel: torch.Tensor) -> torch.Tensor:
    """Warp a random inner quadrilateral of `panel` [S, S, 3] to the full square, so that no border is extrapolated."""
    max_index = len(panel) - 1
    corners = np.array([[0, 0], [max_index, 0], [max_index, max_index], [0, max_index]], np.float32)
    shifts = np.array([[rng.uniform(0, MAX_CORNER_SHIFT_FRACTION) for _ in corner] for corner in corners], np.float32)
    homography = cv2.getPerspectiveTransform(corners + shifts * (max_index - 2 * corners), corners)
    warped = cv2.warpPerspective(panel.numpy(), homography, (len(panel),) * 2, borderMode=cv2.BORDER_REPLICATE)
    return torch.from_numpy(warped)
