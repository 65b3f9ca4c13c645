"""Diffusion inversion nodes: from an image's latent to the noise that reconstructs it."""

import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ...samplers.freeinv.comfy_samplers import FreeInvSampler
from ...samplers.freeinv.inversion import InversionRequest
from ...samplers.freeinv.inversion_cache import get_or_record_inversion
from ...samplers.freeinv.solver import SOLVERS, SolverOptions
from ...samplers.freeinv.transforms import TRANSFORMS, count_branches
from ..reporting import build_node_output, build_report_output
from ..schema import (
    InversionSocket,
    build_fixed_seed_input,
    build_fraction_input,
    build_int_input,
    build_schema,
    group_inputs,
)


def build_method_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "solver", list(SOLVERS), tooltip="`ddim` is the authors'. `lookahead` costs the same and returns closer."
        ),
        io.Combo.Input(
            "transform",
            list(TRANSFORMS),
            tooltip="How the latent is shown to the model at each step. `rotate` with `ddim` is the authors' FreeInv.",
        ),
        build_fixed_seed_input("Chooses the transforms."),
        build_int_input(
            "branches",
            1,
            1,
            8,
            "How many transforms are averaged at each step, at that many times the cost. "
            "`none` has only 1, `flip` 3 and `rotate` 4.",
        ),
    ]


def describe_limits(method: SolverOptions, requested_steps: int = 0, actual_steps: int = 0) -> str:
    """Report `branches` and `steps` where they exceed the number of distinct transforms or timesteps."""
    messages = []
    if (branch_count := count_branches(method.transform, method.branches)) < method.branches:
        messages.append(f"`branches` is {method.branches}, but `{method.transform}` has only {branch_count}.")
    if actual_steps < requested_steps:
        messages.append(
            f"`steps` is {requested_steps}, but the model has only {actual_steps} timesteps within `strength`."
        )
    return " ".join(messages) or "All settings were used as typed."


class FreeInvInvert(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Edit/FreeInv Invert",
            "Finds the noise that leads back to a picture or clip. It runs again only when its own inputs change.",
            inputs=[
                io.Model.Input("model", tooltip="Any diffusion or flow model."),
                io.Latent.Input("latent", tooltip="From VAE Encode: a picture, or the frames of a clip."),
                io.Conditioning.Input("source", tooltip="Describes the picture as it is."),
                build_int_input("steps", 16, 2, 200, "For both directions. The authors use 50."),
                build_fraction_input(
                    "strength", 1.0, "How far into the noise to go. Lower values give a weaker edit.", minimum=0.05
                ),
                *build_method_inputs(),
                io.Latent.Input(
                    "others",
                    optional=True,
                    tooltip="Other pictures of the same size to average over, as more branches.",
                ),
                io.Vae.Input("vae", optional=True, tooltip="Makes the live previews sharp, here and in the edit."),
            ],
            outputs=[InversionSocket.Output(display_name="inversion"), build_report_output()],
        )

    @classmethod
    @group_inputs
    def execute(cls, model: ModelPatcher, job: InversionRequest, method: SolverOptions) -> io.NodeOutput:
        inversion = get_or_record_inversion(model, job, method)
        return build_node_output(inversion, report=describe_limits(method, job.steps, len(inversion.sigmas) - 1))


class FreeInvSamplers(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Edit/FreeInv Samplers",
            "Inversion and its way back as a matched pair of samplers, for SamplerCustomAdvanced.",
            inputs=[io.Sigmas.Input("sigmas", tooltip="From any scheduler, in either order."), *build_method_inputs()],
            outputs=[
                io.Sampler.Output("invert", display_name="invert"),
                io.Sampler.Output("sample", display_name="sample"),
                io.Sigmas.Output(display_name="sigmas"),
                build_report_output(),
            ],
        )

    @classmethod
    @group_inputs
    def execute(cls, sigmas: torch.Tensor, method: SolverOptions) -> io.NodeOutput:
        sigmas = sigmas.cpu().sort(descending=True).values
        samplers = (FreeInvSampler(method, sigmas, is_inverting) for is_inverting in (True, False))
        return build_node_output(*samplers, sigmas, report=describe_limits(method))
