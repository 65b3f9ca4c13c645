"""A ray-cast product on a textured floor, and the same floor without it, which gives a ground-truth shadow.

Light is accumulated in linear RGB and encoded as sRGB, as in a camera.
"""

import math
import random
from dataclasses import dataclass

import cv2
import numpy as np
import skimage.data
import torch
from numpy.typing import NDArray

from ...imaging.core.geometry import Size
from ...imaging.core.types import Array
from .render import CUBE_HALF_EXTENT, INTERSECTORS, FloatArray, generate_camera_rays, get_z_rotation_matrix, to_float32
from .scenes import FLOOR_COLORS, SHAPES, SOLID_COLORS, Camera

TEXTURES = ("gravel", "brick", "grass", "tiles")  # the first three are CC0 photographs in scikit-image
SUN_RAY_COUNT, SKY_RAY_COUNT = 24, 96
MAX_SKY_GRID_HEIGHT = 700  # in pixels, of the grid on which the sky's soft shadow is computed
BOUNDING_SPHERE_RADIUS = 1.6  # every solid lies within this distance of (0, 0, 1)


@dataclass(frozen=True)
class ProductRender:
    """Images [H, W, C]. `cutout_rgba` is the product under white studio light, and `relit` its RGB in scene light."""

    background: torch.Tensor
    floor: torch.Tensor  # with the product's shadow and reflection
    cutout_rgba: torch.Tensor
    relit: torch.Tensor
    other_floor: torch.Tensor | None  # the same illumination on a different region of the texture

    def composite_product(self, floor: torch.Tensor, relit: bool = False) -> torch.Tensor:
        return torch.lerp(floor, self.relit if relit else self.cutout_rgba[..., :3], self.cutout_rgba[..., 3:])


def encode_srgb(linear_rgb: Array) -> torch.Tensor:
    """Apply the sRGB transfer function in place, in chunks of rows, since an image may have 24 megapixels."""
    image = torch.from_numpy(linear_rgb).float().clamp_(0, 1)
    for rows in image.split(32):
        rows.copy_(torch.where(rows < 0.0031308, 12.92 * rows, 1.055 * rows ** (1 / 2.4) - 0.055))
    return image


def sample_cone_directions(direction_count: int, sin_half_angle: float, axis: FloatArray) -> FloatArray:
    """Return unit vectors [direction_count, 3] on a Fibonacci spiral around `axis`.

    With `sin_half_angle`=1 they are a cosine-weighted sample of the hemisphere.
    """
    radii, angles = (
        sin_half_angle * np.sqrt((np.arange(direction_count) + 0.5) / direction_count),
        2.39996 * np.arange(direction_count),
    )
    tangent = np.cross(axis, [1, 0, 0])
    tangent /= np.linalg.norm(tangent)
    local_directions = np.stack([radii * np.cos(angles), radii * np.sin(angles), np.sqrt(1 - radii**2)], 1)
    return (local_directions @ np.stack([tangent, np.cross(axis, tangent), axis])).astype(np.float32)


def compute_visibility(shape: str, points: FloatArray, light_directions: FloatArray) -> FloatArray:
    """Return the unoccluded fraction [N] of `light_directions` [M, 3] at each of `points` [3, N]."""
    offsets, axis = (
        points - to_float32([[0], [0], [1]]),
        light_directions.mean(0) / np.linalg.norm(light_directions.mean(0)),
    )
    axial_distance, slope = axis @ offsets, math.tan(math.acos((light_directions @ axis).min()))
    candidate_indices = np.flatnonzero(
        (offsets**2).sum(0) - axial_distance**2
        < (BOUNDING_SPHERE_RADIUS + slope * (BOUNDING_SPHERE_RADIUS + abs(axial_distance))) ** 2
    )
    visibility = np.ones(points.shape[1], np.float32)
    for chunk in np.array_split(candidate_indices, 1 + len(candidate_indices) // 30_000):
        origins = np.ascontiguousarray(points[:, chunk])
        visibility[chunk] -= sum(
            INTERSECTORS[shape](origins, direction[:, None])[0] > 0 for direction in light_directions
        ) / len(light_directions)
    footprints = {"ball": np.ones(1), "cube": abs(points[:2]).max(0) / CUBE_HALF_EXTENT, "cone": np.hypot(*points[:2])}
    return visibility * (footprints[shape] >= 1)


def load_texture(name: str) -> FloatArray:
    """Return a square reflectance texture with values around 1."""
    image = getattr(skimage.data, "gravel" if name == "tiles" else name)().astype(np.float32)
    texture = 1 + 0.25 * (image - image.mean()) / image.std()
    if name == "tiles":
        joints = np.arange(len(image)) % 128 < 4
        texture = (0.7 + 0.3 * texture) * np.where(joints | joints[:, None], 0.45, 1)
    return texture.clip(0.1).astype(np.float32)


def draw_text_texture(size: Size) -> FloatArray:
    """Return the flattened reflectance [H * W] of lines of dark text on white."""
    text_image, line_height = np.full(size, 255, np.uint8), max(size.height // 40, 8)
    for top in range(line_height, size.height, 2 * line_height):
        cv2.putText(
            text_image,
            "EASEL No. 5 " * 12,
            (0, top),
            cv2.FONT_HERSHEY_SIMPLEX,
            line_height / 30,
            20,
            1 + line_height // 12,
        )
    return text_image.astype(np.float32).ravel() / 255


def render_product(seed: int, size: Size, other_floor: bool = False) -> ProductRender:
    """Render a product. `seed` cycles through the shapes and textures, and two in five floors are glossy."""
    rng = random.Random(f"studio {seed}")
    shape, texture, gloss = SHAPES[seed % 3], load_texture(TEXTURES[seed % 4]), 0.12 * (seed % 5 in (1, 3))
    camera = Camera(rng.uniform(0.9, 1.15), rng.uniform(0, math.tau), rng.uniform(13, 16))
    sun_azimuth, sun_elevation = camera.azimuth + rng.choice((-1, 1)) * rng.uniform(0.9, 2.4), rng.uniform(0.75, 1.0)
    sun_direction = to_float32(
        [
            math.cos(sun_azimuth) * math.cos(sun_elevation),
            math.sin(sun_azimuth) * math.cos(sun_elevation),
            math.sin(sun_elevation),
        ]
    )
    sun_rays = sample_cone_directions(SUN_RAY_COUNT, rng.choice((0.02, 0.08, 0.2)), sun_direction)
    sunlight, skylight = (
        to_float32([0.8, rng.uniform(0.55, 0.75), rng.uniform(0.35, 0.65)]),
        to_float32([0.26, 0.29, 0.34]),
    )
    product_albedo, floor_albedo = (
        to_float32(rng.choice(list(palette.values()))) ** 2.2 for palette in (SOLID_COLORS, FLOOR_COLORS)
    )
    product_albedo, texture_rotation = 0.15 + 0.7 * product_albedo, get_z_rotation_matrix(rng.uniform(0, math.tau))

    def intersect_floor(grid: Size) -> tuple[FloatArray, FloatArray, FloatArray]:
        origin, rays = generate_camera_rays(camera, *grid)
        return origin, rays, origin - origin[2] / rays[2] * rays

    def intersect_product(origin: FloatArray, rays: FloatArray) -> tuple[NDArray[np.intp], FloatArray]:
        """Return (indices of the rays that hit the solid above the floor, unit normals at those hits)."""
        distance, normals = INTERSECTORS[shape](origin, rays)
        hit_indices = np.flatnonzero((distance > 0) & (origin[2] + distance * rays[2] > 0))
        return hit_indices, (normals[:, hit_indices] / np.linalg.norm(normals[:, hit_indices], axis=0)).T

    def shade_product(normals: FloatArray) -> FloatArray:
        return product_albedo * (
            np.maximum(normals @ sun_direction, 0)[:, None] * sunlight + (0.85 + 0.15 * normals[:, 2:]) * skylight
        )

    sky_grid = Size(*(round(side_length * min(1, MAX_SKY_GRID_HEIGHT / size.height)) for side_length in size))
    origin, rays, points = intersect_floor(size)
    with np.errstate(invalid="ignore", divide="ignore"):  # a miss is NaN
        sky_visibility = compute_visibility(
            shape, intersect_floor(sky_grid)[2], sample_cone_directions(SKY_RAY_COUNT, 1, to_float32([0, 0, 1]))
        )
        sun_visibility = compute_visibility(shape, points, sun_rays).reshape(*size, 1)
        hit_indices, normals = intersect_product(origin, rays)
        flip = to_float32([[1], [1], [-1]])
        mirrored_indices, mirrored_normals = (
            intersect_product(origin * flip, rays * flip) if gloss else (hit_indices[:0], normals[:0])
        )
    sky_visibility = np.asarray(
        cv2.resize(cv2.GaussianBlur(sky_visibility.reshape(sky_grid), (0, 0), 1), size[::-1]), np.float32
    )[..., None]
    # A glossy floor reflects the sky, except where it reflects the product.
    reflection = np.zeros((math.prod(size), 3), np.float32)
    reflection[mirrored_indices] = shade_product(mirrored_normals) - skylight
    reflection = gloss * (skylight + cv2.blur(reflection.reshape(*size, 3), (1 + size.height // 200,) * 2))
    texture_u, texture_v = (110 * (texture_rotation @ points)[:2]).reshape(2, *size)
    del rays, points

    def render_floor(irradiance: FloatArray, specular: FloatArray, offset: float = 0) -> torch.Tensor:
        """Shade two texture layers, the second six times finer, so that the floor has detail at pixel scale."""
        coarse_texture, fine_texture = (
            cv2.remap(
                layer, scale * texture_u + offset, scale * texture_v + offset, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP
            )
            for layer, scale in ((texture, 1), (0.5 + 0.5 * load_texture("gravel"), 6))
        )
        return encode_srgb((coarse_texture * fine_texture)[..., None] * (floor_albedo * irradiance) + specular)

    label_albedo = np.where(abs(normals[:, 2] - 0.2) < 0.5, draw_text_texture(size)[hit_indices], 1)[:, None]
    studio_rgb, relit_rgb, coverage = (np.zeros((math.prod(size), channels), np.float32) for channels in (3, 3, 1))
    studio_rgb[hit_indices], relit_rgb[hit_indices], coverage[hit_indices] = (
        label_albedo * product_albedo * (0.75 + 0.2 * normals[:, 2:]),
        label_albedo * shade_product(normals),
        1,
    )
    alpha = (2 * cv2.blur(coverage.reshape(size), (3, 3)) - 1).clip(0, 1).round(4) * coverage.reshape(size)
    shadowed_irradiance = sun_visibility * (sun_direction[2] * sunlight) + sky_visibility * skylight
    return ProductRender(
        render_floor(sun_direction[2] * sunlight + skylight, gloss * skylight),
        render_floor(shadowed_irradiance, reflection),
        torch.cat([encode_srgb(studio_rgb.reshape(*size, 3)), torch.from_numpy(alpha)[..., None]], -1),
        encode_srgb(relit_rgb.reshape(*size, 3)),
        render_floor(shadowed_irradiance, reflection, 200.0) if other_floor else None,
    )
