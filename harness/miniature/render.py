"""A small ray caster for the procedural scenes.

Each intersector takes a ray origin [3, 1] and directions [3, N] in the solid's coordinates, and returns distances [N],
which are NaN for a miss, and unnormalized normals [3, N].
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .scenes import FLOOR_COLORS, Camera, Scene

PANEL_SIZE = 128
TAN_HALF_FOV = 0.3  # tangent of half the vertical field of view
LIGHT_DIRECTION = np.array([0.45, 0.3, 0.84], dtype=np.float32)
CONE_HEIGHT = 2.2
CUBE_HALF_EXTENT = 0.8

type FloatArray = NDArray[np.floating]


def to_float32(values: Sequence[float | Sequence[float]]) -> FloatArray:
    return np.array(values, dtype=np.float32)


def generate_camera_rays(camera: Camera, height: int, width: int) -> tuple[FloatArray, FloatArray]:
    sin, cos = math.sin(camera.polar), math.cos(camera.polar)
    back = to_float32([sin * math.cos(camera.azimuth), sin * math.sin(camera.azimuth), cos])
    right = to_float32([-math.sin(camera.azimuth), math.cos(camera.azimuth), 0])
    origin = to_float32([camera.x, camera.y, 0.3]) + camera.radius * back
    v, u = np.meshgrid(
        *(
            TAN_HALF_FOV * (2 * np.arange(pixel_count, dtype=np.float32) + 1 - pixel_count) / height
            for pixel_count in (height, width)
        ),
        indexing="ij",
    )
    rays = np.outer(right, u) - np.outer(np.cross(back, right), v) - back[:, None]
    return origin[:, None], rays


def intersect_sphere(origin: FloatArray, rays: FloatArray) -> tuple[FloatArray, FloatArray]:
    origin = origin - to_float32([[0], [0], [1]])
    a, b = (rays * rays).sum(0), (origin * rays).sum(0)
    distance = (-b - np.sqrt(b * b - a * ((origin * origin).sum(0) - 1))) / a
    return distance, origin + distance * rays


def intersect_cube(origin: FloatArray, rays: FloatArray) -> tuple[FloatArray, FloatArray]:
    origin = origin - to_float32([[0], [0], [CUBE_HALF_EXTENT]])
    slab_center, slab_half_width = -origin / rays, CUBE_HALF_EXTENT / np.abs(rays)
    entry = (slab_center - slab_half_width).max(0)
    return np.where(entry < (slab_center + slab_half_width).min(0), entry, np.nan), -np.sign(rays) * (
        slab_center - slab_half_width == entry
    )


def intersect_cone(origin: FloatArray, rays: FloatArray) -> tuple[FloatArray, FloatArray]:
    origin = origin - to_float32([[0], [0], [CONE_HEIGHT]])
    quadric = to_float32([[1], [1], [-1 / CONE_HEIGHT**2]])
    a, b = (quadric * rays * rays).sum(0), (quadric * origin * rays).sum(0)
    distance = (-b - np.sqrt(b * b - a * (quadric * origin * origin).sum(0))) / a
    point = origin + distance * rays
    return np.where(point[2] < 0, distance, np.nan), quadric * point


INTERSECTORS = {"ball": intersect_sphere, "cube": intersect_cube, "cone": intersect_cone}


def get_z_rotation_matrix(angle: float) -> FloatArray:
    return to_float32([[math.cos(angle), math.sin(angle), 0], [-math.sin(angle), math.cos(angle), 0], [0, 0, 1]])


def shade_floor(scene: Scene, points: FloatArray) -> FloatArray:
    floor = scene.floor
    if floor is None:
        return np.ones_like(points)
    waves = np.sin(
        (get_z_rotation_matrix(floor.yaw_angle) @ points)[:2] * (math.tau / floor.period)
        + to_float32(floor.phase)[:, None]
    )
    pattern = {"plain": 0 * waves[0], "striped": waves[0], "checked": 1.5 * waves[0] * waves[1]}[floor.pattern]
    color = to_float32(FLOOR_COLORS[floor.color_name])[:, None] * (
        1 + to_float32(floor.color_gradient) @ np.tanh(points[:2])
    )
    color *= 1 + 0.16 * np.tanh(4 * pattern)
    for solid in scene.solids:
        squared_distance = (points[0] - solid.x + 0.4 * solid.size) ** 2 + (points[1] - solid.y + 0.3 * solid.size) ** 2
        color *= 1 - 0.4 / (1 + (squared_distance / solid.size**2) ** 3)
    return color


def render_scene(
    scene: Scene, camera: Camera, height: int = PANEL_SIZE, width: int = PANEL_SIZE
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (image [H, W, 3], labels [H, W]). Label 0 is the floor, i + 1 is solid i, and -1 is the subject's knob."""
    origin, rays = generate_camera_rays(camera, height, width)
    depth = -origin[2] / rays[2]
    color = shade_floor(scene, origin + depth * rays)
    labels = np.zeros(height * width, dtype=np.int8)
    for label, solid in [*enumerate(scene.solids, 1), *([(-1, scene.knob)] if scene.knob else [])]:
        rotation = get_z_rotation_matrix(solid.yaw_angle)
        local_origin = rotation @ (origin - to_float32([[solid.x], [solid.y], [0]])) / solid.size
        with np.errstate(invalid="ignore", divide="ignore"):  # a miss is NaN, which fails the depth test
            distance, normal = INTERSECTORS[solid.shape](local_origin, rotation @ rays / solid.size)
        visible_indices = np.flatnonzero(distance < depth)
        cosine = (
            (rotation @ LIGHT_DIRECTION)
            @ normal[:, visible_indices]
            / np.linalg.norm(normal[:, visible_indices], axis=0)
        )
        color[:, visible_indices] = to_float32(solid.rgb)[:, None] * (0.7 + 0.3 * cosine)
        depth[visible_indices], labels[visible_indices] = distance[visible_indices], label
    image = torch.from_numpy(color.clip(0, 1).T.copy()).reshape(height, width, 3)
    return image, torch.from_numpy(labels).reshape(height, width)
