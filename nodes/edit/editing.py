"""Nodes that edit an inverted image or video, composite the edit and measure the reconstruction error."""

from dataclasses import replace
from statistics import fmean

import torch
from comfy.sd import CLIP
from comfy_api.latest import io

from ...families.presets import resolve_cfg
from ...imaging.core.metrics import compute_reconstruction_error
from ...imaging.pipelines.edit_transfer.pipeline import DEFAULT_BLEND, paste_edit
from ...samplers.freeinv.editing import EDITORS, EditRequest, sample_edit
from ...samplers.freeinv.prompt_alignment import encode_prompts
from ..mask_sources import add_graph_inputs, drop_placeholder
from ..progress import show_progress
from ..reporting import build_node_output, build_report_output, describe_settings
from ..schema import (
    InversionSocket,
    OpenCVNode,
    build_fraction_input,
    build_guided_cfg_input,
    build_schema,
    group_inputs,
)

DEFAULT_EDIT_CFG = 4.0


class EditPrompts(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Edit/Edit Prompts",
            "Encodes what a picture is and what it should become, with the words that Prompt-to-Prompt needs.",
            inputs=[
                io.Clip.Input("clip", tooltip="The checkpoint's text encoder."),
                io.String.Input("source_text", default="", multiline=True, tooltip="The picture as it is."),
                io.String.Input(
                    "edited_text", default="", multiline=True, tooltip="The same words, with some swapped or added."
                ),
            ],
            outputs=[io.Conditioning.Output(display_name="source"), io.Conditioning.Output(display_name="positive")],
        )

    @classmethod
    def execute(cls, clip: CLIP, source_text: str, edited_text: str) -> io.NodeOutput:
        return io.NodeOutput(*encode_prompts(clip, source_text, edited_text))


class FreeInvKSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        node_schema = build_schema(
            cls,
            "Edit/FreeInv KSampler",
            "Samples back from an inversion, changing what the prompt changes and leaving the rest.",
            inputs=[
                io.Model.Input("model", tooltip="The model that made the inversion."),
                InversionSocket.Input("inversion", tooltip="From FreeInv Invert. It brings the steps and the source."),
                io.Conditioning.Input("positive", tooltip="What the picture should become."),
                io.Conditioning.Input("negative", tooltip="What to steer away from; usually an empty prompt."),
                build_guided_cfg_input(DEFAULT_EDIT_CFG),
                io.Combo.Input(
                    "editor", list(EDITORS), tooltip="What the edit takes from the source; the help page compares them."
                ),
                build_fraction_input(
                    "preserve",
                    1.0,
                    "1 keeps the source wherever the two prompts agree. Lower it to restyle the whole picture. "
                    "0 uses the inverted latent alone.",
                ),
                io.Mask.Input("mask", optional=True, tooltip="1 may change. The rest always comes back as it was."),
            ],
            outputs=[
                io.Latent.Output(display_name="latent"),
                io.Mask.Output(display_name="region"),
                io.Boolean.Output(display_name="recolour"),
                build_report_output(),
            ],
        )
        return add_graph_inputs(node_schema)

    @classmethod
    @show_progress
    @group_inputs
    def execute(cls, edit: EditRequest) -> io.NodeOutput:
        cfg = resolve_cfg(edit.model, edit.cfg, DEFAULT_EDIT_CFG)
        report = describe_settings(edit.model, edit, {"cfg": cfg})
        mask = drop_placeholder(edit.mask, "mask", cls.hidden)
        return build_node_output(*sample_edit(replace(edit, cfg=cfg, mask=mask)), report=report)


class PasteEdit(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Edit/Paste Edit",
            "Puts any editor's result back into its original, at full size. What did not change keeps its pixels.",
            inputs=[
                io.Image.Input("original", tooltip="The picture or frames before the edit, at full size."),
                io.Image.Input("result", tooltip="What the editor made of it, at any size."),
                io.Mask.Input(
                    "region", optional=True, tooltip="From FreeInv KSampler. Changes are looked for only there."
                ),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="Painted on `original`: just what to take from `result`. Without it, the edit is found.",
                ),
                io.Int.Input(
                    "blend",
                    default=DEFAULT_BLEND,
                    min=0,
                    max=512,
                    optional=True,
                    tooltip="Fades the edit out over this many pixels past a painted `mask`. Nothing else changes.",
                ),
                io.Boolean.Input(
                    "recolour",
                    default=False,
                    optional=True,
                    tooltip="The edit changed only a thing's colour, so keep its outline and shading from `original`. "
                    "FreeInv KSampler has an output for this.",
                ),
            ],
            outputs=[io.Image.Output(display_name="image"), io.Mask.Output(display_name="mask")],
        )

    @classmethod
    @show_progress
    def execute(
        cls,
        original: torch.Tensor,
        result: torch.Tensor,
        region: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        blend: int = DEFAULT_BLEND,
        recolour: bool = False,
    ) -> io.NodeOutput:
        return io.NodeOutput(*paste_edit(original, result, region, mask, blend, recolour))


class CompareReconstruction(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Edit/Compare Reconstruction",
            "Measures how close a result is to its original, and shows where they differ.",
            inputs=[
                io.Image.Input("original", tooltip="The picture or frames that went into VAE Encode."),
                io.Image.Input("result", tooltip="From VAE Decode."),
                io.Float.Input("gain", default=4.0, min=1.0, max=100.0, tooltip="Brightens the difference picture."),
            ],
            outputs=[io.Float.Output(display_name="psnr"), io.Image.Output(display_name="difference")],
        )

    @classmethod
    @show_progress
    def execute(cls, original: torch.Tensor, result: torch.Tensor, gain: float) -> io.NodeOutput:
        psnr_values, difference = compute_reconstruction_error(original, result, gain)
        return io.NodeOutput(round(fmean(psnr_values), 2), difference)
