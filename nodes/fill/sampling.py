"""Nodes that sample a canvas, or prepare it for another sampler."""

from dataclasses import replace
from typing import get_args

from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io

from ...families.conditioning import Latent
from ...families.presets import AUTO_STEPS, SamplerSettings
from ...imaging.pipelines.canvas.layout import Layout
from ...samplers.fast.patch import apply_fast_sampling
from ...samplers.leftrefill.attention_map import sample_and_draw_attention
from ...samplers.leftrefill.job import ConditioningMode, RefillJob
from ...samplers.leftrefill.multi_reference import select_first_views
from ...samplers.leftrefill.reference_mosaic import merge_references_into_mosaic
from ...samplers.leftrefill.refill import REFILL_WRAPPER_KEY, prepare_refill, resolve_sampling, sample_job
from ...samplers.seeded import with_step_seed
from ..progress import show_progress
from ..reporting import build_node_output, build_report_output, describe_sampler_settings
from ..schema import (
    build_auto_cfg_input,
    build_fraction_input,
    build_int_input,
    build_layout_input,
    build_sampler_input,
    build_scheduler_input,
    build_schema,
    build_seed_input,
    group_inputs,
)


def build_job_inputs() -> list[io.Input]:
    return [
        io.Model.Input("model", tooltip="An inpainting checkpoint or an edit model. Any other gets a noise mask."),
        io.Vae.Input("vae", tooltip="The checkpoint's VAE."),
        io.Conditioning.Input("positive", tooltip="From LeftRefill Prompt, or any text prompt."),
        io.Conditioning.Input("negative", tooltip="From LeftRefill Prompt, or any text prompt."),
        io.Image.Input("canvas", tooltip="From Stitch Canvas."),
        io.Mask.Input("mask", tooltip="From Stitch Canvas."),
        build_layout_input(),
    ]


def build_denoise_input() -> io.Input:
    return build_fraction_input(
        "denoise", 1.0, "1 ignores what is under the mask. Lower values start from it.", minimum=0.01
    )


def build_reference_inputs() -> list[io.Input]:
    show_input = io.Combo.Input(
        "show",
        list(get_args(ConditioningMode.__value__)),
        default="auto",
        optional=True,
        tooltip="What the model sees. `auto` gives an editing model the `references` as it expects them, and "
        "other models the `canvas`; for Kontext, choose. With `target and references`, a prompt can edit image 1.",
    )
    tooltip = "For Qwen, H3 Image and Fibo 2: encodes LeftRefill Prompt's text again, together with the pictures."
    return [show_input, io.Clip.Input("clip", optional=True, tooltip=tooltip)]


def build_sampling_inputs() -> list[io.Input]:
    return [
        build_seed_input(),
        build_int_input(
            "steps",
            AUTO_STEPS,
            AUTO_STEPS,
            1000,
            "0 is automatic: the steps of the model's own template, or 50 on U-Nets. A distilled Flux.2 Klein needs 4.",
        ),
        build_auto_cfg_input("the model's own, or 2.5 on U-Nets. `report` gives the value used"),
        build_sampler_input("`euler_ancestral` on U-Nets (the authors' DDIM at eta 1), otherwise `euler`"),
        build_scheduler_input("`ddim_uniform` on U-Nets (the authors' timesteps), otherwise the model's own"),
        build_denoise_input(),
    ]


def resolve_and_describe_settings(job: RefillJob, requested_settings: SamplerSettings) -> tuple[SamplerSettings, str]:
    settings = resolve_sampling(job, requested_settings)
    return settings, describe_sampler_settings(job.model, requested_settings, settings)


class LeftRefillSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Fill/LeftRefill Sampler",
            "Fills the hole in the canvas from its references. The defaults suit SD2, Flux and edit models.",
            inputs=[
                *build_job_inputs(),
                *build_sampling_inputs(),
                io.Combo.Input(
                    "speed",
                    ["exact", "fast"],
                    tooltip="`fast` forecasts some steps, and on an edit model computes only the hole.",
                ),
                build_int_input("variations", 1, 1, 64, "Results for each target, from seed, seed + 1 and so on."),
                *build_reference_inputs(),
            ],
            outputs=[io.Latent.Output(display_name="latent"), build_report_output()],
        )

    @classmethod
    @show_progress
    @group_inputs
    def execute(cls, job: RefillJob, settings: SamplerSettings, speed: str, variations: int) -> io.NodeOutput:
        settings, report = resolve_and_describe_settings(job, settings)
        if speed == "fast":
            job = replace(job, model=apply_fast_sampling(job.model))
        return build_node_output(sample_job(merge_references_into_mosaic(job), settings, variations), report=report)


class LeftRefillConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Fill/LeftRefill Conditioning",
            "Gives KSampler or any other sampler the LeftRefill recipe. Connect all five outputs to it.",
            inputs=[*build_job_inputs(), build_denoise_input(), *build_reference_inputs()],
            outputs=[
                io.Model.Output(display_name="model"),
                io.Conditioning.Output(display_name="positive"),
                io.Conditioning.Output(display_name="negative"),
                io.Latent.Output(display_name="latent"),
                io.Float.Output(display_name="denoise"),
            ],
        )

    @classmethod
    @show_progress
    @group_inputs
    def execute(cls, job: RefillJob, denoise: float) -> io.NodeOutput:
        refill = prepare_refill(job, denoise)
        refill.model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, REFILL_WRAPPER_KEY, with_step_seed)
        return io.NodeOutput(refill.model, *refill.prompts, refill.latent, denoise)


class MergeViews(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Fill/Merge Views",
            "After a stock sampler has filled from several references, keeps one canvas for each target.",
            inputs=[io.Latent.Input("latent", tooltip="From the sampler."), build_layout_input()],
            outputs=[io.Latent.Output(display_name="latent")],
        )

    @classmethod
    def execute(cls, latent: Latent, layout: Layout) -> io.NodeOutput:
        return io.NodeOutput(select_first_views(latent, layout))


class LeftRefillAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Fill/LeftRefill Attention",
            "Samples as LeftRefill Sampler does, and draws where in each reference the hole looked.",
            inputs=[*build_job_inputs(), *build_sampling_inputs(), *build_reference_inputs()],
            outputs=[
                io.Latent.Output(display_name="latent"),
                io.Image.Output(display_name="overall"),
                io.Image.Output(display_name="steps"),
                build_report_output(),
            ],
        )

    @classmethod
    @show_progress
    @group_inputs
    def execute(cls, job: RefillJob, settings: SamplerSettings) -> io.NodeOutput:
        settings, report = resolve_and_describe_settings(job, settings)
        return build_node_output(*sample_and_draw_attention(job, settings), report=report)
