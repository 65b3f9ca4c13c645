"""IPM Init Latent: initializes outpainting from a coarse composition."""

import comfy.samplers
from comfy_api.latest import io

from ..families.presets import AUTO_STEPS
from ..samplers.ipm.initialization import compute_initial_state
from ..samplers.ipm.request import DEFAULT_SCENE_CFG, InitLatentRequest, resolve_request
from ..samplers.seeded import SeededNoise
from .progress import show_progress
from .reporting import build_node_output, build_report_output, describe_sampler_settings
from .schema import (
    PolicySocket,
    build_fraction_input,
    build_guided_cfg_input,
    build_int_input,
    build_sampler_input,
    build_scheduler_input,
    build_schema,
    build_seed_input,
    group_inputs,
)


def build_start_input() -> io.Input:
    tooltip = "The share of sampling that the composition replaces. Higher follows the composition more closely."
    return build_fraction_input("start", 0.45, tooltip, 0.05, 0.9)


class IPMInitLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Scene/IPM Init Latent",
            "Starts an out-painting midway, from a coarse composition in which the subject has not grown.",
            inputs=[
                io.Model.Input("model", tooltip="An inpainting or ordinary checkpoint, U-Net or flow."),
                io.Vae.Input("vae", tooltip="The checkpoint's VAE."),
                io.Conditioning.Input("positive", tooltip="Describes the subject and its scene."),
                io.Conditioning.Input("negative", tooltip="What to steer away from."),
                io.Image.Input("image", tooltip="From Place Subject."),
                io.Mask.Input("mask", tooltip="From Place Subject. 1 is painted."),
                build_seed_input(),
                build_int_input(
                    "steps",
                    AUTO_STEPS,
                    AUTO_STEPS,
                    1000,
                    "Of a whole run; `start` skips some. 0 is the model's own, or 20.",
                ),
                build_guided_cfg_input(DEFAULT_SCENE_CFG),
                build_sampler_input("`euler`"),
                build_scheduler_input("the model's own, or `simple`"),
                build_start_input(),
                build_fraction_input("hybrid", 1.0, "1 starts from the composition alone. 0 is ordinary sampling."),
                PolicySocket.Input(
                    "policy", optional=True, tooltip="Predicts the composition. Without it, one is drafted."
                ),
                io.Image.Input("backdrop", optional=True, tooltip="Your own rough composition: a sketch or any photo."),
            ],
            outputs=[
                io.Conditioning.Output("positive_out", display_name="positive"),
                io.Conditioning.Output("negative_out", display_name="negative"),
                io.Noise.Output(display_name="noise"),
                io.Sigmas.Output(display_name="sigmas"),
                io.Latent.Output(display_name="latent"),
                io.Image.Output(display_name="preview"),
                io.Guider.Output(display_name="guider"),
                io.Sampler.Output(display_name="sampler"),
                build_report_output(),
            ],
        )

    @classmethod
    @show_progress
    @group_inputs
    def execute(cls, request: InitLatentRequest) -> io.NodeOutput:
        requested, request = request, resolve_request(request)
        report = describe_sampler_settings(request.model, requested, request)
        initial_state, guider = compute_initial_state(request), comfy.samplers.CFGGuider(request.model)
        prompts, sampler = initial_state.scene.inpainting_prompts, comfy.samplers.sampler_object(request.sampler_name)
        guider.set_conds(*prompts)
        guider.set_cfg(request.cfg)
        return build_node_output(
            *prompts,
            SeededNoise(request.seed),
            initial_state.sigmas,
            initial_state.latent,
            initial_state.preview,
            guider,
            sampler,
            report=report,
        )
