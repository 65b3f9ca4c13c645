"""Aligned Fill: model-free inpainting from registered reference images and by patch synthesis."""

import torch
from comfy_api.latest import io

from ...imaging.pipelines.photo_fill.pipeline import fill_images
from ..mask_sources import add_graph_inputs, require_mask
from ..progress import show_progress
from ..schema import OpenCVNode, build_schema
from .inputs import build_cutout_inputs, build_image_inputs, build_margin_inputs, build_paired_input, collect_references


class AlignedFill(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        node_schema = build_schema(
            cls,
            "Fill/Aligned Fill",
            "Fills a hole from the photo itself, or from other photos of the place, at full size and with no model.",
            inputs=[
                *build_image_inputs(),
                *build_margin_inputs(),
                *build_cutout_inputs(),
                build_paired_input(),
            ],
            outputs=[
                io.Image.Output(display_name="image"),
                io.Mask.Output(
                    display_name="unsure", tooltip="What no reference shows reliably, for a model to paint."
                ),
                io.String.Output(display_name="report", tooltip="How much of each hole came from each source."),
            ],
        )
        return add_graph_inputs(node_schema)

    @classmethod
    @show_progress
    def execute(
        cls,
        target: torch.Tensor,
        mask: torch.Tensor,
        grow: int,
        blend: int,
        paired: bool = False,
        **reference_inputs: torch.Tensor | None,
    ) -> io.NodeOutput:
        require_mask(mask, cls.hidden)
        references = collect_references(target, mask, reference_inputs, paired)
        return io.NodeOutput(*fill_images(target, mask, references, grow, blend))
