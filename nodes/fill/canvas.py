"""Nodes that build a side-by-side canvas and composite its inpainted half back into the target."""

import torch
from comfy_api.latest import io

from ...imaging.pipelines.canvas.builder import CropOptions, build_layout, render_canvases
from ...imaging.pipelines.canvas.compositing import composite_results
from ...imaging.pipelines.canvas.hints import build_hint_canvases
from ...imaging.pipelines.canvas.layout import Layout
from ..mask_sources import add_graph_inputs, require_mask
from ..progress import show_progress
from ..schema import LayoutSocket, OpenCVNode, build_layout_input, build_panel_size_input, build_schema, group_inputs
from .inputs import build_cutout_inputs, build_image_inputs, build_margin_inputs, build_paired_input, collect_references


class StitchCanvas(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        cutout_input, *extra_cutout_inputs = build_cutout_inputs()
        node_schema = build_schema(
            cls,
            "Fill/Stitch Canvas",
            "Crops around the mask for any model to fill, with a reference on the left if there is one.",
            inputs=[
                *build_image_inputs(),
                build_panel_size_input(
                    "The crop has about this many pixels squared: 512 for SD1.5 and SD2, 704 for SDXL, 768 for Flux "
                    "Fill, and 1024 for a model that takes the crop alone."
                ),
                io.Boolean.Input(
                    "zoom",
                    default=True,
                    tooltip="Crop to each hole and its surroundings, so the fill keeps the photo's detail.",
                ),
                *build_margin_inputs(),
                io.Mask.Input(
                    "reference_region",
                    optional=True,
                    tooltip="Paint the part of `reference` to fill from. Without it, that part is found by matching.",
                ),
                cutout_input,
                io.Mask.Input(
                    "subject_mask", optional=True, tooltip="Keeps only this part of `reference`: a segmenter's mask."
                ),
                *extra_cutout_inputs,
                build_paired_input(),
                io.Boolean.Input(
                    "one_crop",
                    default=False,
                    optional=True,
                    tooltip="Keep far-apart holes in one crop, for a text encoder that reads the crop, as Qwen's does.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="canvas"),
                io.Mask.Output(display_name="mask"),
                LayoutSocket.Output(display_name="layout"),
                io.Image.Output(display_name="crop"),
                io.Mask.Output(display_name="crop_mask"),
                io.Image.Output(display_name="references"),
            ],
        )
        return add_graph_inputs(node_schema)

    @classmethod
    @show_progress
    @group_inputs
    def execute(
        cls,
        target: torch.Tensor,
        mask: torch.Tensor,
        crop_options: CropOptions,
        paired: bool = False,
        **reference_inputs: torch.Tensor | None,
    ) -> io.NodeOutput:
        require_mask(mask, cls.hidden)
        layout = build_layout(target, mask, collect_references(target, mask, reference_inputs, paired), crop_options)
        canvases, masks = render_canvases(layout)
        crops = (batch[:: layout.view_count, :, layout.seam_column :] for batch in (canvases, masks))
        return io.NodeOutput(
            canvases, masks, layout, *crops, canvases[:, :, : layout.seam_column] if layout.seam_column else None
        )


class StitchHint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Fill/Stitch Hint",
            "Places a ControlNet hint on the canvas as the target was placed.",
            inputs=[
                io.Image.Input("hint", tooltip="A hint for the whole target, at any resolution."),
                build_layout_input(),
                io.Image.Input(
                    "reference_hint",
                    optional=True,
                    tooltip="A hint for the whole reference. Without it, the ControlNet stays off that half.",
                ),
            ],
            outputs=[io.Image.Output(display_name="hint")],
        )

    @classmethod
    @show_progress
    def execute(cls, hint: torch.Tensor, layout: Layout, reference_hint: torch.Tensor | None = None) -> io.NodeOutput:
        return io.NodeOutput(build_hint_canvases(hint, layout, reference_hint))


class CropRight(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Fill/Crop Right",
            "Blends the filled hole back into the target, at the target's own size.",
            inputs=[
                io.Image.Input(
                    "canvas", lazy=True, tooltip="The decoded canvas or crop, at any size. Extra rows are variations."
                ),
                build_layout_input(),
                io.Boolean.Input(
                    "best_first",
                    default=False,
                    optional=True,
                    tooltip="Sorts the variations by their agreement with the references.",
                ),
            ],
            outputs=[io.Image.Output(display_name="image"), io.Mask.Output(display_name="mask")],
        )

    @classmethod
    def check_lazy_status(cls, layout: Layout, **_: object) -> list[str]:
        """Request `canvas` only if a mask is non-empty. Otherwise the model is not even loaded."""
        return ["canvas"] if any(target.mask.any() for target in layout.targets) else []

    @classmethod
    @show_progress
    def execute(cls, canvas: torch.Tensor | None, layout: Layout, best_first: bool = False) -> io.NodeOutput:
        if canvas is None:  # every mask is empty, so the model would return the canvases unchanged
            canvas = render_canvases(layout)[0][:: layout.view_count]
        return io.NodeOutput(*composite_results(canvas, layout, best_first))
