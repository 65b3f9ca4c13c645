"""Split Tiles: cutting a large image into overlapping tiles of a model's size."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from ...core.batches import get_batch_item
from ...core.conversion import to_array
from ...core.geometry import Box, Size, round_up_size
from ...core.mask_inputs import parse_optional_masks, validate_mask_shape
from ...core.masks import InpaintRegion, build_inpaint_region
from ...core.placement import PANEL_SIZE_MULTIPLE, Placement, pad_to_panel
from ...core.progress import track_progress
from ...core.types import Array, BoolMask
from ...core.validation import CHECK_SOURCE_HINT, validate_finite, validate_images

MAX_TILE_COUNT = 4096
HALO_RADIUS = 4  # pixels around a subject into which a VAE bleeds its color


@dataclass(frozen=True, eq=False)
class Tile:
    batch_index: int
    placement: Placement
    row_weights: Array  # [H], the blend weight against the tile above
    column_weights: Array  # [W], against the tile to the left


@dataclass(frozen=True, eq=False)
class Tiling:
    images: Array
    subject_regions: tuple[InpaintRegion, ...]  # one for each image; `weight` is 1 on what is kept
    tiles: tuple[Tile, ...]

    def crop_image(self, tile: Tile) -> Array:
        """Return the tile's RGB, clipped to [0, 1], the range that a VAE encodes."""
        crop = self.images[tile.batch_index][tile.placement.source_box.slices]
        return pad_to_panel(crop[..., :3].clip(0, 1), tile.placement)

    def crop_mask(self, tile: Tile) -> BoolMask:
        """Return the pixels of the tile that a model may change."""
        subject_mask = self.subject_regions[tile.batch_index].crop_repaint_mask(tile.placement.source_box)
        return pad_to_panel(~subject_mask, tile.placement)


def split_tiles(images: torch.Tensor, subject_masks: torch.Tensor | None, panel_size: int, overlap: float) -> Tiling:
    """Cover `images` with tiles that overlap by the fraction `overlap`, omitting those that show only the subject."""
    images = validate_images(images, "image")
    size = Size.from_image(images)
    rows, columns = (compute_tile_weights(length, panel_size, round(overlap * panel_size)) for length in size)
    if (count := len(images) * len(rows) * len(columns)) > MAX_TILE_COUNT:
        raise ValueError(
            f"`panel_size`={panel_size} and `overlap`={overlap:g} give {count} tiles, past the limit of "
            f"{MAX_TILE_COUNT}. Raise `panel_size`."
        )
    validate_finite(images, "image", CHECK_SOURCE_HINT)
    regions, tiles = find_subject_regions(subject_masks, images), []
    box = Box(0, 0, *(min(panel_size, length) for length in size))
    for index, top, left in itertools.product(range(len(regions)), rows, columns):
        placement = Placement(size, box.translate(top, left), box, round_up_size(box.size, PANEL_SIZE_MULTIPLE))
        if not regions[index].crop_repaint_mask(placement.source_box).all():
            tiles.append(Tile(index, placement, rows[top], columns[left]))
    if not tiles:
        raise ValueError(
            "`subject_mask` covers all of `image`, so there is nothing to refine. It is 1 on what to keep."
        )
    return Tiling(to_array(images.expand(len(regions), -1, -1, -1)), regions, tuple(tiles))


def render_tiles(tiling: Tiling) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return each tile and its mask, as batches of one."""
    images = [torch.from_numpy(tiling.crop_image(tile))[None] for tile in track_progress(tiling.tiles, 0.7)]
    return images, [torch.from_numpy(tiling.crop_mask(tile))[None].float() for tile in track_progress(tiling.tiles)]


def compute_tile_weights(length: int, tile_length: int, overlap: int) -> dict[int, Array]:
    """Spread tiles evenly along one axis, and return each one's blend weights by its start.

    A tile fades in over `overlap` pixels midway through its overlap with the previous one, where both have context.
    """
    tile_length = min(tile_length, length)
    step_count = math.ceil((length - tile_length) / (tile_length - overlap)) if length > tile_length else 0
    starts = [round(index * (length - tile_length) / max(step_count, 1)) for index in range(step_count + 1)]
    centers = np.arange(tile_length, dtype=np.float32) + 0.5
    return {0: np.ones_like(centers)} | {
        start: (0.5 + (centers - (previous + tile_length - start) / 2) / overlap).clip(0, 1)
        for previous, start in itertools.pairwise(starts)
    }


def find_subject_regions(subject_masks: torch.Tensor | None, images: torch.Tensor) -> tuple[InpaintRegion, ...]:
    """Return a region for each item of the two batches, broadcast together. It is empty where there is no subject."""
    empty, size = InpaintRegion.create_empty(Box(0, 0, 0, 0)), Size.from_image(images)
    if (parsed := parse_optional_masks(subject_masks, "subject_mask")) is None:
        return (empty,) * len(images)
    masks = to_array(validate_mask_shape(parsed, images, "subject_mask", "image"))
    indices = range(max(len(images), len(masks)))
    return tuple(build_inpaint_region(get_batch_item(masks, index), size, 0, HALO_RADIUS) or empty for index in indices)
