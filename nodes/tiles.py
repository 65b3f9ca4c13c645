"""Tiling nodes, for refining an image that exceeds the model's resolution."""

import torch
from comfy_api.latest import io

from ..imaging.pipelines.tiling.merging import merge_tiles
from ..imaging.pipelines.tiling.splitting import Tiling, render_tiles, split_tiles
from ..samplers.seeded import SEED_MODULUS
from .progress import show_progress
from .schema import (
    OpenCVNode,
    TilingSocket,
    build_fraction_input,
    build_panel_size_input,
    build_schema,
    build_seed_input,
)


class SplitTiles(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Scene/Split Tiles",
            "Cuts a picture into overlapping tiles. The nodes after it run once for each.",
            inputs=[
                io.Image.Input("image", tooltip="The scene at its final size, such as Restore Subject's."),
                build_panel_size_input("A tile's side, to suit the model."),
                build_fraction_input(
                    "overlap", 0.12, "The least share of a tile that its neighbour also shows.", 0.05, 0.5
                ),
                build_seed_input(),
                io.Mask.Input("subject_mask", optional=True, tooltip="1 on what to keep: Restore Subject's mask."),
            ],
            outputs=[
                io.Image.Output(display_name="tiles", is_output_list=True),
                io.Mask.Output(display_name="masks", is_output_list=True),
                TilingSocket.Output(display_name="tiling"),
                io.Int.Output(display_name="seeds", is_output_list=True),
            ],
        )

    @classmethod
    @show_progress
    def execute(
        cls, image: torch.Tensor, panel_size: int, overlap: float, seed: int, subject_mask: torch.Tensor | None = None
    ) -> io.NodeOutput:
        tiling = split_tiles(image, subject_mask, panel_size, overlap)
        tiles, masks = render_tiles(tiling)
        # With a shared seed, the model would generate the same pattern at the same position in every tile.
        return io.NodeOutput(tiles, masks, tiling, [(seed + index) % SEED_MODULUS for index in range(len(tiles))])


class MergeTiles(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Scene/Merge Tiles",
            "Joins refined tiles without seams. The subject keeps its own pixels.",
            inputs=[
                io.Image.Input("tiles", tooltip="From VAE Decode: one result for each tile, in order."),
                TilingSocket.Input("tiling", tooltip="From the Split Tiles that made the tiles."),
            ],
            outputs=[io.Image.Output(display_name="image")],
            is_input_list=True,
        )

    @classmethod
    @show_progress
    def execute(cls, tiles: list[torch.Tensor], tiling: list[Tiling]) -> io.NodeOutput:
        if len(tiling) > 1:
            raise ValueError(
                f"`tiling` has {len(tiling)} items, because Split Tiles was given a list of images. "
                "Give it one image, or one batch."
            )
        return io.NodeOutput(merge_tiles(tiles, tiling[0]))
