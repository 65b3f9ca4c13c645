"""The inputs that Stitch Canvas, Aligned Fill and Clip Fill share."""

import torch
from comfy_api.latest import io

from ...imaging.photometric.references import MAX_REFERENCES, Reference, assign_references_to_targets, read_references
from ..schema import build_int_input

EXTRA_REFERENCE_INPUTS = {f"reference_{number}": f"cutout_mask_{number}" for number in range(2, MAX_REFERENCES + 1)}


def build_image_inputs() -> list[io.Input]:
    tooltip = "Another picture of the scene or object. A batch is several views."
    return [
        io.Image.Input("target", tooltip="The picture to fill, at any size."),
        io.Mask.Input("mask", tooltip="What to fill. A stroke of any opacity replaces; a wide fade fades."),
        io.Image.Input("reference", optional=True, tooltip=tooltip),
        *(
            io.Image.Input(name, optional=True, tooltip="A further view, at any size.")
            for name in EXTRA_REFERENCE_INPUTS
        ),
    ]


def build_margin_inputs(grow_tooltip: str = "Widens the mask by this many of the target's pixels.") -> list[io.Input]:
    return [
        build_int_input("grow", 8, 0, 512, grow_tooltip),
        build_int_input("blend", 16, 0, 512, "Fades the fill out over this many pixels past the grown mask."),
    ]


def build_cutout_inputs() -> list[io.Input]:
    """Build the cutout mask input of `reference`, followed by those of `EXTRA_REFERENCE_INPUTS`."""
    return [
        io.Mask.Input(mask, optional=True, tooltip=f"Removes part of `{name}`: Load Image's mask of a cut-out PNG.")
        for name, mask in ({"reference": "cutout_mask"} | EXTRA_REFERENCE_INPUTS).items()
    ]


def build_paired_input() -> io.Input:
    tooltip = "For a folder of shots: picture i of each reference batch serves target i alone."
    return io.Boolean.Input("paired", default=False, optional=True, tooltip=tooltip)


def collect_references(
    target: torch.Tensor, mask: torch.Tensor, reference_inputs: dict[str, torch.Tensor | None], paired: bool | None
) -> list[list[Reference]]:
    """Return the references of each target, from the images and masks in `reference_inputs` (keyed by input name)."""
    references_by_input = {}
    if (first_images := reference_inputs.get("reference")) is not None:
        masks = (
            reference_inputs.get("reference_region"),
            reference_inputs.get("cutout_mask"),
            reference_inputs.get("subject_mask"),
        )
        references_by_input["reference"] = read_references(first_images, "reference", *masks)
    for image_input, cutout_input in EXTRA_REFERENCE_INPUTS.items():
        if (images := reference_inputs.get(image_input)) is not None:
            references_by_input[image_input] = read_references(
                images, image_input, None, reference_inputs.get(cutout_input), cutout_socket=cutout_input
            )
    return assign_references_to_targets(references_by_input, max(len(target), mask.shape[:-2].numel()), paired)
