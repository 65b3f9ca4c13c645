"""Camera poses in spherical coordinates around an object: parsing, formatting and view selection."""

import math
import random
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

MAX_POSE_COUNT = 720
POSE_SYNTAX_HINT = "Write `azimuth, elevation, distance` with the angles in degrees; the last two may be left out."
NUMBER_TRANSLATION_TABLE = str.maketrans(",\N{MINUS SIGN}", ".-", "°")


class Pose(NamedTuple):
    """Angles are in degrees, and `azimuth` increases as the camera moves right. Only relative poses matter."""

    azimuth: float
    elevation: float = 0.0
    distance: float = 0.0

    def encode_relative_pose(self, reference: "Pose") -> tuple[float, float, float, float]:
        """Return LeftRefill's encoding (d polar, sin d azimuth, cos d azimuth, d radius) relative to `reference`.

        The polar angle is measured from the zenith, in radians.
        """
        azimuth_delta = math.radians(self.azimuth - reference.azimuth)
        polar_delta = math.radians(reference.elevation - self.elevation)
        return polar_delta, math.sin(azimuth_delta), math.cos(azimuth_delta), self.distance - reference.distance

    def compute_absolute_differences(self, other: "Pose") -> tuple[float, float, float]:
        """Return the absolute difference from `other` in each component. The azimuth's is at most 180 degrees."""
        azimuth_delta = math.remainder(self.azimuth - other.azimuth, 360)
        return abs(azimuth_delta), abs(self.elevation - other.elevation), abs(self.distance - other.distance)

    def compute_angular_distance(self, other: "Pose") -> float:
        """Return the Euclidean distance to `other` in (azimuth, elevation), in degrees."""
        return math.hypot(*self.compute_absolute_differences(other)[:2])


def parse_pose(fields: Sequence[str], location: str) -> Pose:
    """Parse one line's `fields`, in which a comma is a decimal separator. `location` names the line in errors."""
    try:
        pose = Pose(
            *(float(unicodedata.normalize("NFKC", field).translate(NUMBER_TRANSLATION_TABLE)) for field in fields)
        )
        if all(map(math.isfinite, pose)):
            return pose
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{location} is not a pose: `{', '.join(fields)[:60]}`. {POSE_SYNTAX_HINT}")


def parse_poses(text: str, input_name: str) -> list[Pose]:
    """Parse one pose from each non-empty line of `text`. `input_name` names the input in errors."""
    lines = {f"Line {line_number} of `{input_name}`": line for line_number, line in enumerate(text.splitlines(), 1)}
    poses = [
        parse_pose(fields, location) for location, line in lines.items() if (fields := split_fields(line, location))
    ]
    if not 0 < len(poses) <= MAX_POSE_COUNT:
        raise ValueError(
            f"`{input_name}` has {len(poses)} poses. Give 1 to {MAX_POSE_COUNT}, one on each line. {POSE_SYNTAX_HINT}"
        )
    return poses


def split_fields(line: str, location: str) -> list[str]:
    """Split `line` into numeric fields. Raise if a comma could be either a separator or a decimal comma."""
    if ";" in line:
        return re.findall(r"[^\s;°]+", line)
    # A decimal point, or two commas without whitespace between them, shows that the commas are separators.
    if (ambiguous := re.search(r"(\d+),(\d+)", line)) and not re.search(r"\.|,[^\s,]+,\S", line):
        integer_part, decimal_part = ambiguous.groups()
        raise ValueError(
            f"{location} has `{ambiguous[0]}`. Write `{integer_part}.{decimal_part}` for one number, "
            f"or `{integer_part}, {decimal_part}` for two."
        )
    return re.findall(r"[^\s,°]+", line)


def format_poses(poses: Sequence[Pose]) -> str:
    return "\n".join(", ".join(f"{value:g}" for value in pose) for pose in poses)


def generate_orbit(view_count: int, sweep: float, elevation: float, distance: float) -> list[Pose]:
    """Return `view_count` evenly spaced poses with azimuths in (0, `sweep`], so a full orbit has no duplicate."""
    return [Pose(sweep * (index + 1) / view_count, elevation, distance) for index in range(view_count)]


def select_view_chain(target: Pose, known_poses: Sequence[Pose], reference_count: int, max_length: int) -> list[int]:
    """Return the indices of the `max_length` entries of `known_poses` nearest to `target`, nearest last.

    The first `reference_count` entries are real images. A chain of two or more includes one of them, to limit error
    accumulation.
    """
    sorted_indices = sorted(
        range(len(known_poses)), key=lambda index: round(target.compute_angular_distance(known_poses[index]), 6)
    )
    chain = sorted_indices[:max_length]
    if len(chain) > 1 and min(chain) >= reference_count:
        chain[-1] = next(index for index in sorted_indices if index < reference_count)
    return chain[::-1]


def sample_random_walk(rng: random.Random, poses: Sequence[Pose], length: int) -> list[Pose]:
    """Return a walk of `length` over `poses`, each step going to the nearer of two random unvisited poses.

    Short steps match inference, where a new view is generated from the nearest known one.
    """
    walk = [rng.choice(poses)]
    while len(walk) < length:
        unvisited = [pose for pose in poses if pose not in walk] or [pose for pose in poses if pose != walk[-1]] or walk
        walk.append(min(rng.choices(unvisited, k=2), key=walk[-1].compute_angular_distance))
    return walk
