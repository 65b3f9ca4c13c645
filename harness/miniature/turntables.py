"""LeftRefill training scenes: turntable views of objects, and image pairs for an image-to-image task."""

import math
import random
from dataclasses import replace

import torch
from torch.nn import functional

from ...samplers.leftrefill.poses import Pose
from .render import render_scene
from .scenes import Camera, Scene, sample_camera, sample_scene, sample_solid

TURNTABLE_PANEL_SIZE = 64


def sample_turntable_scene(rng: random.Random) -> Scene:
    """Return two solids of different colors on opposite sides of the turntable's center, on white."""
    first, second = (sample_solid(rng, 0, 0.3, 0.42) for _ in range(2))
    if first.color_name == second.color_name:
        return sample_turntable_scene(rng)
    angle = rng.uniform(0, math.tau)
    offsets = rng.uniform(0.4, 0.55), -rng.uniform(0.4, 0.55)
    solids = zip((first, second), offsets, strict=True)
    return Scene(
        tuple(replace(solid, x=offset * math.cos(angle), y=offset * math.sin(angle)) for solid, offset in solids),
        None,
        None,
    )


def sample_pose(rng: random.Random) -> Pose:
    return Pose(rng.uniform(0, 360), rng.uniform(20, 45), rng.uniform(3.3, 3.6))


def render_turntable_view(scene: Scene, pose: Pose) -> torch.Tensor:
    camera = Camera(math.radians(90 - pose.elevation), math.radians(pose.azimuth), pose.distance)
    image, _ = render_scene(scene, camera, 2 * TURNTABLE_PANEL_SIZE, 2 * TURNTABLE_PANEL_SIZE)
    return functional.avg_pool2d(image.movedim(-1, 0), 2).movedim(0, -1)


def render_turntable_views(seed: int, view_count: int) -> tuple[Scene, list[Pose], torch.Tensor]:
    """Return (scene, poses, views [view_count, H, W, 3])."""
    rng = random.Random(f"toy {seed}")
    scene, poses = sample_turntable_scene(rng), [sample_pose(rng) for _ in range(view_count)]
    return scene, poses, torch.stack([render_turntable_view(scene, pose) for pose in poses])


def render_cutout_pair(seed: int) -> torch.Tensor:
    """Return [2, H, W, 3]: a scene, and its subject alone on white from the same camera."""
    rng = random.Random(f"cut-out {seed}")
    scene, camera = sample_scene(rng), sample_camera(rng)
    return torch.stack([render_scene(variant, camera)[0] for variant in (scene, scene.isolate_subject())])
