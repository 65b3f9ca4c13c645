"""Nodes that composite a cutout onto a background image and transfer a generated shadow to it."""

import torch
from comfy_api.latest import io

from ..imaging.pipelines.shadow_transfer.compositing import restore_photos
from ..imaging.pipelines.shadow_transfer.placement import ProductPlacement, place_products
from .mask_sources import add_graph_inputs
from .progress import show_progress
from .scene import build_position_inputs, build_subject_mask_inputs, read_subjects
from .schema import OpenCVNode, StagingSocket, build_fraction_input, build_panel_size_input, build_schema


class PlaceOnPhoto(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        node_schema = build_schema(
            cls,
            "Scene/Place on Photo",
            "Puts a cut-out on your own photo, and crops its surroundings for a model to add a shadow.",
            inputs=[
                io.Image.Input("image", tooltip="The cut-out, at any size."),
                io.Image.Input("background", tooltip="The photo to stand it in, at any size."),
                build_fraction_input(
                    "scale", 0.3, "The subject's size, where 1 just fits the photo. 0 keeps its own size."
                ),
                *build_position_inputs(),
                build_fraction_input(
                    "reach", 1.2, "How far a shadow or reflection may go, in lengths of the subject.", 0.1, 3
                ),
                build_panel_size_input("The crop's size, to suit the model."),
                *build_subject_mask_inputs(),
            ],
            outputs=[
                io.Image.Output(display_name="image"),
                io.Mask.Output(display_name="mask"),
                StagingSocket.Output(display_name="staging"),
            ],
        )
        return add_graph_inputs(node_schema)

    @classmethod
    @show_progress
    def execute(
        cls,
        image: torch.Tensor,
        background: torch.Tensor,
        panel_size: int,
        mask: torch.Tensor | None = None,
        subject_mask: torch.Tensor | None = None,
        **position: float,
    ) -> io.NodeOutput:
        subjects = read_subjects(image, mask, subject_mask, cls.hidden)
        return io.NodeOutput(*place_products(background, subjects, panel_size, **position))


class RestorePhoto(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Scene/Restore Photo",
            "Gives back the photo with the subject in it. Only the light that the model painted is taken from it.",
            inputs=[
                io.Image.Input("image", tooltip="The painted crop, from any model and at any size."),
                StagingSocket.Input("staging", tooltip="From the Place on Photo that made the crop."),
                build_fraction_input(
                    "shadow", 1.0, "The strength of the shadow and reflection. 1 is as painted.", 0, 2
                ),
                build_fraction_input(
                    "relight", 0.0, "How much of the scene's light the subject takes. 0 keeps its pixels."
                ),
            ],
            outputs=[
                io.Image.Output(display_name="image"),
                io.Mask.Output(display_name="subject_mask"),
                io.Image.Output("shadow_layer", display_name="shadow"),
                io.Image.Output(display_name="reflection"),
            ],
        )

    @classmethod
    @show_progress
    def execute(
        cls, image: torch.Tensor, staging: tuple[ProductPlacement, ...], shadow: float, relight: float
    ) -> io.NodeOutput:
        return io.NodeOutput(*restore_photos(image, staging, shadow, relight))
