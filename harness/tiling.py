"""Tiled refinement through the real nodes, two baseline merging methods, and a seam visibility metric."""

from typing import Any

import nodes as stock
import torch

from ..imaging.pipelines.tiling.splitting import Tiling
from .calls import Checkpoint, call_node
from .shadow_evaluation import apply_high_pass

SEAM_HALF_WIDTH_PIXELS = 4  # measured on each side of a seam
SEAM_SEGMENT_PIXELS = 32  # the color step is averaged over segments of this length


def add_random_texture(tiles: list[torch.Tensor]) -> list[torch.Tensor]:
    """Simulate a model by adding independent noise and an independent color cast to each of `tiles`."""
    generator = torch.Generator().manual_seed(0)
    color_casts = 0.03 * torch.randn(len(tiles), 3, generator=generator)
    return [
        tile + color_cast + 0.03 * torch.randn(*tile.shape[:3], 1, generator=generator)
        for tile, color_cast in zip(tiles, color_casts, strict=True)
    ]


def refine_tile(
    checkpoint: Checkpoint, tile: torch.Tensor, mask: torch.Tensor, text: str, **sampler_settings: Any
) -> Any:
    """Run the stock inpainting nodes that the templates place between splitting and merging."""
    positive, negative = (call_node(stock.CLIPTextEncode, clip=checkpoint.clip, text=prompt) for prompt in (text, ""))
    inputs = {"positive": positive, "negative": negative, "vae": checkpoint.vae, "pixels": tile, "mask": mask}
    positive, negative, latent = call_node(stock.InpaintModelConditioning, **inputs)
    inputs = {"model": checkpoint.model, "positive": positive, "negative": negative, "latent_image": latent}
    return call_node(
        stock.VAEDecode, vae=checkpoint.vae, samples=call_node(stock.KSampler, **inputs, **sampler_settings)
    )


def merge_tiles_baseline(tiles: list[torch.Tensor], tiling: Tiling, feathered: bool) -> torch.Tensor:
    """Merge `tiles` with a hard cut in the middle of each overlap, or with a cross-fade if `feathered`."""
    merged = torch.tensor(tiling.images[..., :3])
    for result, tile in zip(tiles, tiling.tiles, strict=True):
        vertical_weight, horizontal_weight = (
            torch.from_numpy(weights if feathered else weights.round())
            for weights in (tile.row_weights, tile.column_weights)
        )
        content = result[0][tile.placement.destination_box.slices]
        merged[tile.batch_index][tile.placement.source_box.slices].lerp_(
            content, vertical_weight.outer(horizontal_weight)[..., None]
        )
    return merged


def measure_seams(merged: torch.Tensor, tiling: Tiling) -> tuple[float, float]:
    """Return (color step across the seams, texture contrast on the seams) of `merged` minus the input image.

    Each value is relative to the same measurement on lines a third of a tile away, so 1 means an invisible seam.
    """
    residual, measurements = merged[0] - torch.from_numpy(tiling.images[0]), []
    for shift_thirds in (0, 1):
        color_steps, textures = [], []
        for axis in range(2):
            lines, detail = residual.movedim(axis, 0), apply_high_pass(residual).movedim(axis, 0)
            spans = {
                tile.placement.source_box.slices[axis].start: (tile.row_weights, tile.column_weights)[axis]
                for tile in tiling.tiles
            }
            for start in spans.keys() - {0}:
                seam = start + int((spans[start] < 0.5).sum()) + shift_thirds * len(spans[start]) // 3
                first, last = seam - SEAM_HALF_WIDTH_PIXELS, seam + SEAM_HALF_WIDTH_PIXELS
                color_step = lines[first:seam].mean(0) - lines[seam:last].mean(0)
                color_steps.append(
                    color_step.unfold(0, SEAM_SEGMENT_PIXELS, SEAM_SEGMENT_PIXELS).mean(-1).square().mean()
                )
                textures.append(detail[first:last].square().mean())
        measurements.append(torch.tensor([color_steps, textures]).mean(1).sqrt())
    color_step, texture = (measurements[0] / measurements[1]).tolist()
    return color_step, texture
