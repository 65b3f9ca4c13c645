"""The miniature's training and evaluation data: images, canvases and their masks (1 = repaint)."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from .render import PANEL_SIZE, render_scene
from .scenes import FIRST_HELD_OUT_SEED, Camera, Scene, sample_camera, sample_nearby_camera, sample_scene

type Example = tuple[torch.Tensor, torch.Tensor, str, bool]


def make_box_mask(top: int, left: int, bottom: int, right: int) -> torch.Tensor:
    mask = torch.zeros(PANEL_SIZE, PANEL_SIZE)
    mask[max(top, 0) : bottom, max(left, 0) : right] = 1
    return mask


def sample_box_mask(rng: random.Random) -> torch.Tensor:
    height, width = rng.randint(32, 90), rng.randint(32, 90)
    top, left = rng.randint(-8, PANEL_SIZE - height + 8), rng.randint(-8, PANEL_SIZE - width + 8)
    return make_box_mask(top, left, top + height, left + width)


def sample_stroke_mask(rng: random.Random) -> torch.Tensor:
    image = Image.new("F", (PANEL_SIZE, PANEL_SIZE))
    points = [(rng.randrange(PANEL_SIZE), rng.randrange(PANEL_SIZE)) for _ in range(rng.randint(2, 5))]
    ImageDraw.Draw(image).line(points, fill=1, width=rng.randint(16, 40), joint="curve")
    return torch.from_numpy(np.array(image))


def sample_covering_mask(rng: random.Random, region: torch.Tensor) -> torch.Tensor:
    """Return a box mask over `region`, with random margins so that the mask does not reveal the region's outline."""
    rows, columns = region.nonzero().T.tolist()
    top, left, bottom, right = (rng.randint(2, 16) for _ in range(4))
    return make_box_mask(min(rows) - top, min(columns) - left, max(rows) + bottom, max(columns) + right)


def get_subject_mask(labels: torch.Tensor) -> torch.Tensor:
    return labels.abs() == 1


def sample_inpainting_mask(rng: random.Random, labels: torch.Tensor) -> torch.Tensor:
    selector = rng.random()
    if selector < 0.25:
        return rng.choice((sample_box_mask, sample_stroke_mask))(rng)
    region = get_subject_mask(labels) if selector < 0.7 else labels == rng.choice(labels[labels != 0].unique().tolist())
    if rng.random() < 0.25:
        return torch.from_numpy(ndimage.distance_transform_edt(~region.numpy()) < rng.randint(4, 16)).float()
    return sample_covering_mask(rng, region)


def sample_outpainting_mask(rng: random.Random, labels: torch.Tensor) -> torch.Tensor:
    """Return an outpainting mask. It often preserves only part of the subject, which teaches object expansion."""
    box = sample_box_mask(rng).bool()
    return (~rng.choice((get_subject_mask(labels), labels == 1, get_subject_mask(labels) & box, box))).float()


def sample_training_mask(
    rng: random.Random, labels: torch.Tensor, full_probability: float, outpainting_probability: float
) -> torch.Tensor:
    selector = rng.random()
    if selector < full_probability:
        return torch.ones(PANEL_SIZE, PANEL_SIZE)
    return (
        sample_outpainting_mask if selector < full_probability + outpainting_probability else sample_inpainting_mask
    )(rng, labels)


def sample_scene_and_camera(rng: random.Random) -> tuple[Scene, Camera]:
    scene, camera = sample_scene(rng), sample_camera(rng)
    return scene.isolate_subject() if rng.random() < 0.06 else scene, camera


def make_single_example(seed: int) -> Example:
    """Return (image, mask, caption, False): 50% text-to-image, 30% outpainting and 20% inpainting."""
    rng = random.Random(f"single {seed}")
    scene, camera = sample_scene_and_camera(rng)
    image, labels = render_scene(scene, camera)
    return (
        image,
        sample_training_mask(rng, labels, full_probability=0.5, outpainting_probability=0.3),
        scene.caption,
        False,
    )


def make_canvas_example(seed: int) -> Example:
    """Return ([reference | target], mask, caption, whether both panels show the same scene)."""
    rng = random.Random(f"canvas {seed}")
    scene, camera = sample_scene_and_camera(rng)
    target, labels = render_scene(scene, camera)
    is_same_scene = rng.random() < 0.93
    reference, _ = (
        render_scene(scene, sample_nearby_camera(rng, camera))
        if is_same_scene
        else render_scene(*sample_scene_and_camera(rng))
    )
    mask = sample_training_mask(rng, labels, full_probability=0.05, outpainting_probability=0.07)
    return torch.cat([reference, target], 1), torch.cat([torch.zeros_like(mask), mask], 1), scene.caption, is_same_scene


@dataclass(frozen=True)
class FillCase:
    """Batches in the layout of ComfyUI's IMAGE [B, H, W, C] and MASK [B, H, W]."""

    target: torch.Tensor
    mask: torch.Tensor
    reference: torch.Tensor
    subject: torch.Tensor
    subject_in_reference: torch.Tensor


def make_held_out_cases(case_count: int, first_index: int = 0) -> FillCase:
    """Return `case_count` held-out scenes, each with its whole subject masked."""
    cases = []
    for index in range(first_index, first_index + case_count):
        rng = random.Random(f"canvas {FIRST_HELD_OUT_SEED + index}")
        scene, camera = sample_scene(rng), sample_camera(rng)
        target, labels = render_scene(scene, camera)
        reference, reference_labels = render_scene(scene, sample_nearby_camera(rng, camera))
        subjects = get_subject_mask(labels), get_subject_mask(reference_labels)
        cases.append(
            (target, sample_covering_mask(rng, subjects[0]), reference, *(subject.float() for subject in subjects))
        )
    return FillCase(*(torch.stack(field_values) for field_values in zip(*cases, strict=True)))


def make_centered_square_mask(subject: torch.Tensor) -> torch.Tensor:
    """Return a 40 px square mask, a tenth of the image's area, at the centroid of `subject`."""
    top, left = (subject.nonzero().float().mean(0) - 20).clamp(0, PANEL_SIZE - 40).int().tolist()
    return make_box_mask(top, left, top + 40, left + 40)


def make_held_out_square_case(index: int, view_count: int = 1) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the batches (target, mask, references), with a square mask at the subject's centroid."""
    rng = random.Random(f"tenth {FIRST_HELD_OUT_SEED + index}")
    scene, camera = sample_scene(rng), sample_camera(rng)
    target, labels = render_scene(scene, camera)
    references = [render_scene(scene, sample_nearby_camera(rng, camera))[0] for _ in range(view_count)]
    return target[None], make_centered_square_mask(get_subject_mask(labels))[None], torch.stack(references)


def make_controlnet_case(seed: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (target, mask, reference, hint). The reference lacks the subject, and the hint shows it on black."""
    rng = random.Random(f"hinted {seed}")
    scene, camera = sample_scene(rng), sample_camera(rng)
    target, labels = render_scene(scene, camera)
    reference, _ = render_scene(replace(scene, solids=scene.solids[1:], knob=None), sample_nearby_camera(rng, camera))
    subject = get_subject_mask(labels)
    return target, sample_covering_mask(rng, subject), reference, subject[..., None] * torch.tensor(scene.solids[0].rgb)


def render_partial_reference(rng: random.Random, scene: Scene, camera: Camera, direction: float) -> torch.Tensor:
    """Render a nearby view with one half-plane grayed out, like a cutout on a canvas.

    The visible half-plane faces `direction` (radians), and starts up to 10 px from the subject's centroid.
    """
    image, labels = render_scene(scene, sample_nearby_camera(rng, camera))
    row, column = get_subject_mask(labels).nonzero().float().mean(0)
    rows, columns = torch.meshgrid(torch.arange(PANEL_SIZE) - row, torch.arange(PANEL_SIZE) - column, indexing="ij")
    visible_mask = rows * math.sin(direction) + columns * math.cos(direction) > rng.uniform(0, 10)
    return torch.where(visible_mask[..., None], image, 0.5)


def sample_multi_object_view(rng: random.Random) -> tuple[Scene, Camera, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (scene, camera, target, labels, mask), where the mask covers all of the three or four solids."""
    scene, camera = sample_scene(rng), sample_camera(rng)
    if len(scene.solids) < 3:
        return sample_multi_object_view(rng)
    target, labels = render_scene(scene, camera)
    hole_mask = torch.stack(
        [sample_covering_mask(rng, labels == label) for label in labels[labels != 0].unique()]
    ).amax(0)
    return scene, camera, target, labels, hole_mask


def make_multi_view_example(seed: int, view_count: int = 4) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (target, mask, references). 85% of the references show only part of the scene."""
    rng = random.Random(f"views {seed}")
    scene, camera, target, labels, hole_mask = sample_multi_object_view(rng)
    references = [
        render_partial_reference(rng, scene, camera, rng.uniform(0, math.tau))
        if rng.random() < 0.85
        else render_scene(scene, sample_nearby_camera(rng, camera))[0]
        for _ in range(view_count)
    ]
    return target, hole_mask if rng.random() < 0.7 else sample_inpainting_mask(rng, labels), torch.stack(references)


def make_held_out_partial_views(index: int, view_count: int = 4) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the batches (target, mask, references). Each reference shows under half of the scene, on a random side."""
    rng = random.Random(f"views {FIRST_HELD_OUT_SEED + index}")
    scene, camera, target, _, hole_mask = sample_multi_object_view(rng)
    references = [render_partial_reference(rng, scene, camera, rng.uniform(0, math.tau)) for _ in range(view_count)]
    return target[None], hole_mask[None], torch.stack(references)
