"""Image sizes and axis-aligned boxes, in integer pixels."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import NamedTuple

import torch

from .types import Array


class Size(NamedTuple):
    height: int
    width: int

    @classmethod
    def from_image(cls, image: torch.Tensor | Array) -> "Size":
        """Return the size of [..., H, W, C] `image`."""
        return cls(*image.shape[-3:-1])

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    def compute_fit_scale(self, bounds: "Size") -> float:
        """Return the largest scale at which this size fits inside `bounds`."""
        return min(bounds.height / self.height, bounds.width / self.width)

    def has_same_aspect_ratio(self, other: "Size", tolerance: float = 1) -> bool:
        """Whether one size is a scaled copy of the other, to within `tolerance` pixels of the smaller."""
        small, large = sorted((self, other))
        return abs(small.height * large.width - small.width * large.height) <= tolerance * max(large)


@dataclass(frozen=True)
class Box:
    """A half-open rectangle: `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_size(cls, size: Size) -> "Box":
        return cls(0, 0, *size)

    @classmethod
    def from_centered_size(cls, size: Size, bounds: Size) -> "Box":
        """Return a box of `size` centered in `bounds`, rounded as VAE Encode rounds its crop."""
        return cls.from_size(bounds).resize_about_center(size, bounds)

    @classmethod
    def from_vae_crop(cls, size: Size, downscale_factor: int) -> "Box":
        """Return the center crop to a multiple of `downscale_factor` that VAE Encode takes of an image of `size`."""
        return cls.from_centered_size(Size(*(length - length % downscale_factor for length in size)), size)

    @classmethod
    def from_union(cls, boxes: Iterable["Box"]) -> "Box":
        tops, lefts, bottoms, rights = zip(*map(astuple, boxes), strict=True)
        return cls(min(tops), min(lefts), max(bottoms), max(rights))

    @property
    def size(self) -> Size:
        return Size(self.bottom - self.top, self.right - self.left)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def expand(self, margin: int, bounds: Size) -> "Box":
        """Add `margin` pixels on each side, clipped to an image of size `bounds`."""
        expanded = Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)
        return expanded.intersect(Box.from_size(bounds))

    def intersect(self, other: "Box") -> "Box":
        """Return the intersection with `other`, which may have no area."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Box(top, left, max(min(self.bottom, other.bottom), top), max(min(self.right, other.right), left))

    def split_into_tiles(self, length: int) -> Iterator["Box"]:
        for top, left in itertools.product(range(self.top, self.bottom, length), range(self.left, self.right, length)):
            yield Box(top, left, min(top + length, self.bottom), min(left + length, self.right))

    def relative_to(self, outer: "Box") -> "Box":
        return self.translate(-outer.top, -outer.left)

    def translate(self, dy: int, dx: int) -> "Box":
        return Box(self.top + dy, self.left + dx, self.bottom + dy, self.right + dx)

    def resize_about_center(self, size: Size, bounds: Size) -> "Box":
        """Return a box of `size` with the same center, shifted and clipped to lie inside `bounds`."""
        height, width = min(size.height, bounds.height), min(size.width, bounds.width)
        top = min(max((self.top + self.bottom - height) // 2, 0), bounds.height - height)
        left = min(max((self.left + self.right - width) // 2, 0), bounds.width - width)
        return Box(top, left, top + height, left + width)

    def rescale(self, old: Size, new: Size) -> "Box":
        """Return the box that covers this one when the image is resized from `old` to `new`."""
        top, left = self.top * new.height // old.height, self.left * new.width // old.width
        return Box(top, left, -(-self.bottom * new.height // old.height), -(-self.right * new.width // old.width))


def merge_overlapping_boxes[K](boxes: Iterable[tuple[K, Box]]) -> dict[Box, list[K]]:
    """Return disjoint unions of the (key, box) pairs `boxes`, each with the keys of its members."""
    groups: dict[Box, list[K]] = {}
    for key, box in boxes:
        members = [key]
        while overlapping := next((group for group in groups if min(group.intersect(box).size) > 0), None):
            members += groups.pop(overlapping)
            box = Box.from_union([box, overlapping])
        groups[box] = members
    return groups


def get_size(image: Array) -> Size:
    """Return the size of [H, W] or [H, W, C] `image`."""
    return Size(*image.shape[:2])


def compute_geometric_mean_side(size: Size) -> float:
    return math.sqrt(size.height * size.width)


def compute_radius(maps: torch.Tensor, fraction: float) -> int:
    """Return `fraction` of the geometric mean side of [..., H, W] `maps`, in whole pixels and at least 1."""
    return max(1, round(fraction * compute_geometric_mean_side(Size(*maps.shape[-2:]))))


def scale_size(size: Size, scale: float) -> Size:
    return Size(*(max(round(length * scale), 1) for length in size))


def round_up_size(size: Size, multiple: int) -> Size:
    return Size(*(multiple * math.ceil(length / multiple) for length in size))


def limit_area(size: Size, resolution: int, max_scale: float = 1) -> Size:
    """Scale `size` to an area of about `resolution` squared, by a factor of at most `max_scale`."""
    return scale_size(size, min(resolution / compute_geometric_mean_side(size), max_scale))
