"""Procedural 3-D scenes: solids on a patterned floor, with captions, cameras and object masks.

Solids are saturated and floors are not, so a saturation threshold segments a generated image.
"""

import math
import random
from dataclasses import dataclass, replace
from typing import Self

SOLID_COLORS = {
    "red": (0.92, 0.12, 0.12),
    "yellow": (0.95, 0.85, 0.10),
    "green": (0.12, 0.80, 0.18),
    "cyan": (0.10, 0.82, 0.88),
    "blue": (0.14, 0.22, 0.95),
    "purple": (0.80, 0.14, 0.85),
}
FLOOR_COLORS = {
    "sand": (0.80, 0.72, 0.58),
    "slate": (0.36, 0.41, 0.48),
    "moss": (0.46, 0.56, 0.44),
    "rose": (0.78, 0.62, 0.64),
    "ice": (0.68, 0.78, 0.84),
    "coal": (0.25, 0.23, 0.22),
}
SHAPES = ("ball", "cube", "cone")
PATTERNS = ("plain", "striped", "checked")
CAPTION_WORDS = ("a", "on", "floor", "white", *SOLID_COLORS, *FLOOR_COLORS, *SHAPES, *PATTERNS)

# Training uses the seeds below this value; tests and evaluations use the seeds from it upward.
FIRST_HELD_OUT_SEED = 10**9


@dataclass(frozen=True)
class Solid:
    shape: str
    color_name: str
    rgb: tuple[float, ...]
    x: float
    y: float
    size: float
    yaw_angle: float


@dataclass(frozen=True)
class Floor:
    color_name: str
    pattern: str
    period: float
    yaw_angle: float
    phase: tuple[float, float]
    color_gradient: tuple[tuple[float, float], ...]  # (x slope, y slope) per channel; makes each position distinct


@dataclass(frozen=True)
class Camera:
    """A camera that orbits the floor point (`x`, `y`). Angles are in radians, and `polar` is measured from +Z."""

    polar: float
    azimuth: float
    radius: float
    x: float = 0.0
    y: float = 0.0


@dataclass(frozen=True)
class Scene:
    """`solids[0]` is the captioned subject. `knob` is an optional attached part, which outpainting may hallucinate."""

    solids: tuple[Solid, ...]
    knob: Solid | None
    floor: Floor | None

    @property
    def caption(self) -> str:
        subject = self.solids[0]
        ground = f"a {self.floor.pattern} {self.floor.color_name} floor" if self.floor else "white"
        return f"a {subject.color_name} {subject.shape} on {ground}"

    def isolate_subject(self) -> Self:
        return replace(self, solids=self.solids[:1], floor=None)


def sample_solid(rng: random.Random, max_offset: float, min_size: float, max_size: float) -> Solid:
    color = rng.choice(list(SOLID_COLORS))
    rgb = tuple(channel + rng.uniform(-0.05, 0.05) for channel in SOLID_COLORS[color])
    x, y = rng.uniform(-max_offset, max_offset), rng.uniform(-max_offset, max_offset)
    return Solid(rng.choice(SHAPES), color, rgb, x, y, rng.uniform(min_size, max_size), rng.uniform(0, math.tau))


def sample_scene(rng: random.Random) -> Scene:
    subject = sample_solid(rng, 0.4, 0.3, 0.44)
    solids = [subject]
    for _ in range(rng.choice((1, 3, 5, 7))):
        candidate = sample_solid(rng, 1.0, 0.18, 0.27)
        is_separated = all(
            math.dist((candidate.x, candidate.y), (solid.x, solid.y)) > 1.25 * (candidate.size + solid.size)
            for solid in solids
        )
        if is_separated and len(solids) < 4 and candidate.color_name != subject.color_name:
            solids.append(candidate)
    x, y = (
        subject.x + 1.1 * subject.size * math.cos(subject.yaw_angle),
        subject.y + 1.1 * subject.size * math.sin(subject.yaw_angle),
    )
    knob = replace(subject, x=x, y=y, size=subject.size * 0.55) if rng.random() < 0.3 else None
    floor = Floor(
        color_name=rng.choice(list(FLOOR_COLORS)),
        pattern=rng.choice(PATTERNS),
        period=rng.uniform(1.0, 1.5),
        yaw_angle=rng.uniform(0, math.tau),
        phase=(rng.uniform(0, math.tau), rng.uniform(0, math.tau)),
        color_gradient=tuple((rng.uniform(-0.06, 0.06), rng.uniform(-0.06, 0.06)) for _ in range(3)),
    )
    return Scene(tuple(solids), knob, floor)


def sample_camera(rng: random.Random) -> Camera:
    return Camera(rng.uniform(0.65, 1.05), rng.uniform(0, math.tau), rng.uniform(3.7, 4.3))


def sample_nearby_camera(rng: random.Random, camera: Camera) -> Camera:
    """Return `camera` orbited by up to 14 degrees and panned by up to a sixth of the frame."""
    return Camera(
        camera.polar + rng.uniform(-0.08, 0.08),
        camera.azimuth + rng.uniform(-0.25, 0.25),
        camera.radius * rng.uniform(0.94, 1.06),
        camera.x + rng.uniform(-0.4, 0.4),
        camera.y + rng.uniform(-0.4, 0.4),
    )
