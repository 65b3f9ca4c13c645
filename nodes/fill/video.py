"""Clip Fill: model-free video inpainting."""

import torch
from comfy_api.latest import io

from ...imaging.pipelines.video_fill.pipeline import fill_video
from ..mask_sources import add_graph_inputs, require_mask
from ..progress import show_progress
from ..schema import OpenCVNode, build_schema
from .inputs import build_cutout_inputs, build_margin_inputs, collect_references


class ClipFill(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        node_schema = build_schema(
            cls,
            "Fill/Clip Fill",
            "Removes something from a clip with the real pixels of its other frames, at full size and with no model.",
            inputs=[
                io.Image.Input("frames", tooltip="The clip, in order. It may have cuts."),
                io.Mask.Input("mask", tooltip="What to remove: one mask for each frame, or one for all."),
                io.Image.Input(
                    "reference",
                    optional=True,
                    tooltip="A clean plate or a painted frame, for what no frame shows. A batch is several.",
                ),
                *build_margin_inputs(
                    "Widens the mask, in the clip's pixels. Up to 8, only as far as the thing is seen to stick out."
                ),
                build_cutout_inputs()[0],
            ],
            outputs=[
                io.Image.Output(display_name="frames"),
                io.Mask.Output(display_name="unsure", tooltip="What no frame shows reliably, for a model to paint."),
                io.String.Output(
                    display_name="report", tooltip="The shots, the repaired masks, and where the fill is unsure."
                ),
            ],
        )
        return add_graph_inputs(node_schema)

    @classmethod
    @show_progress
    def execute(
        cls, frames: torch.Tensor, mask: torch.Tensor, grow: int, blend: int, **reference_inputs: torch.Tensor | None
    ) -> io.NodeOutput:
        require_mask(mask, cls.hidden)
        reference_images = [
            reference.masked_image for reference in collect_references(frames, mask, reference_inputs, paired=None)[0]
        ]
        return io.NodeOutput(*fill_video(frames, mask, reference_images, grow, blend))
