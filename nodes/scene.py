"""Outpainting nodes: subject placement, subject compositing and the expansion metric."""

import torch
from comfy_api.latest import io

from ..imaging.core.geometry import Size
from ..imaging.core.mask_inputs import is_placeholder, parse_masks, parse_optional_masks, validate_nonempty_masks
from ..imaging.photometric.references import Reference, read_references
from ..imaging.pipelines.outpainting.expansion import measure_expansion
from ..imaging.pipelines.outpainting.output_geometry import compute_output_geometry
from ..imaging.pipelines.outpainting.placement import DEFAULT_OVERLAP, PlacedSubject, place_subjects
from ..imaging.pipelines.outpainting.subject_compositing import restore_subjects
from .mask_sources import add_graph_inputs, drop_placeholder
from .progress import show_progress
from .schema import OpenCVNode, PlacementSocket, build_fraction_input, build_int_input, build_schema


def build_position_inputs() -> list[io.Input]:
    return [
        build_fraction_input("x", 0.5, "0 is against the left edge and 1 against the right."),
        build_fraction_input("y", 0.5, "0 is against the top and 1 against the bottom."),
    ]


def build_subject_mask_inputs() -> list[io.Input]:
    return [
        io.Mask.Input("mask", optional=True, tooltip="1 where the picture is transparent: Load Image's mask."),
        io.Mask.Input("subject_mask", optional=True, tooltip="1 on the subject: a segmenter's mask."),
    ]


def build_optional_pixels_input(name: str, default: int, maximum: int, tooltip: str) -> io.Input:
    """Build an integer input in pixels. It is optional, so that a workflow saved without it still runs."""
    return io.Int.Input(name, default=default, min=0, max=maximum, optional=True, tooltip=tooltip)


def read_subjects(
    image: torch.Tensor, mask: torch.Tensor | None, subject_mask: torch.Tensor | None, hidden: io.HiddenHolder | None
) -> list[Reference]:
    """Return each item of `image` with its alpha, from `mask` (1 = transparent) or `subject_mask` (1 = subject)."""
    subject_mask = drop_placeholder(subject_mask, "subject_mask", hidden)
    if subject_mask is not None and not is_placeholder(subject_mask):
        remedy_message = "The segmenter found no subject. Adjust it, or remove that image from the batch."
        validate_nonempty_masks(parse_masks(subject_mask, "subject_mask"), "subject_mask", remedy_message)
    if (cutout_masks := parse_optional_masks(mask, "mask")) is not None:
        validate_nonempty_masks(
            cutout_masks,
            "mask",
            "Unlike the others, that image is not cut out. Cut it out, or remove it from the batch.",
        )
    return read_references(image, "image", None, mask, subject_mask, cutout_socket="mask")


class PlaceSubject(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        node_schema = build_schema(
            cls,
            "Scene/Place Subject",
            "Puts a cut-out, or a whole photo to extend, on an empty canvas.",
            inputs=[
                io.Image.Input(
                    "image", tooltip="The subject, at any size. Without alpha or a mask, all of it is kept."
                ),
                *(
                    build_int_input(dimension, 512, 64, 8192, f"The canvas's {dimension}, to suit the model.")
                    for dimension in ("width", "height")
                ),
                build_fraction_input("scale", 0.6, "The subject's size, where 1 just fits the canvas.", 0.02),
                *build_position_inputs(),
                *build_subject_mask_inputs(),
                build_optional_pixels_input(
                    "overlap", DEFAULT_OVERLAP, 64, "Canvas pixels of a whole photo's edge to repaint. 0 keeps all."
                ),
            ],
            outputs=[
                io.Image.Output(display_name="image"),
                io.Mask.Output(display_name="mask"),
                PlacementSocket.Output(display_name="placement"),
            ],
        )
        return add_graph_inputs(node_schema)

    @classmethod
    @show_progress
    def execute(
        cls,
        image: torch.Tensor,
        width: int,
        height: int,
        mask: torch.Tensor | None = None,
        subject_mask: torch.Tensor | None = None,
        overlap: int = DEFAULT_OVERLAP,
        **position: float,
    ) -> io.NodeOutput:
        subjects = read_subjects(image, mask, subject_mask, cls.hidden)
        return io.NodeOutput(*place_subjects(subjects, Size(height, width), overlap, **position))


class RestoreSubject(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Scene/Restore Subject",
            "Puts the subject's own pixels back into the painted scene.",
            inputs=[
                io.Image.Input("image", lazy=True, tooltip="From VAE Decode. It may have been upscaled."),
                PlacementSocket.Input("placement", tooltip="From the Place Subject that made the canvas."),
                io.Boolean.Input(
                    "full_size", default=True, tooltip="Enlarge the scene until the subject has all of its pixels."
                ),
                *(
                    build_optional_pixels_input(
                        dimension, 0, 32768, f"The result's exact {dimension}, whatever `full_size` says. 0 is any."
                    )
                    for dimension in ("width", "height")
                ),
            ],
            outputs=[io.Image.Output(display_name="image"), io.Mask.Output(display_name="subject_mask")],
        )

    @classmethod
    def check_lazy_status(
        cls,
        image: torch.Tensor | None,
        placement: tuple[PlacedSubject, ...],
        full_size: bool,
        width: int = 0,
        height: int = 0,
    ) -> list[str]:
        """Validate the output size. ComfyUI calls this before sampling, so an oversized request fails early."""
        compute_output_geometry(placement, full_size, Size(height, width))
        return ["image"]

    @classmethod
    @show_progress
    def execute(
        cls, image: torch.Tensor, placement: tuple[PlacedSubject, ...], full_size: bool, width: int = 0, height: int = 0
    ) -> io.NodeOutput:
        return io.NodeOutput(*restore_subjects(image, placement, full_size, Size(height, width)))


class MeasureExpansion(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Scene/Measure Expansion",
            "Measures how much of the picture a subject has gained in a painted scene.",
            inputs=[
                io.Mask.Input("subject_mask", tooltip="The subject as it was given: Restore Subject's mask."),
                io.Mask.Input("result_mask", tooltip="The subject as any segmenter finds it in the result."),
            ],
            outputs=[io.Float.Output(display_name="expansion"), io.Mask.Output(display_name="growth")],
        )

    @classmethod
    @show_progress
    def execute(cls, subject_mask: torch.Tensor, result_mask: torch.Tensor) -> io.NodeOutput:
        expansion_fractions, growth_masks = measure_expansion(subject_mask, result_mask)
        return io.NodeOutput(float(expansion_fractions.mean()), growth_masks)
