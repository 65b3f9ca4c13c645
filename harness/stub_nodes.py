"""A separate node pack for the test server, since the stock loaders recognize only full-width networks."""

import asyncio
import gc
import logging
from functools import cache
from typing import Any

import folder_paths
import torch
from aiohttp import web
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from easel.harness.editing_models import build_editing_checkpoint
from easel.harness.instruction_models import INSTRUCTION_MODELS, build_instruction_model, restrict_edit_to_center
from easel.harness.miniature import loading
from easel.harness.miniature.transformer import WordEncoder, load_packed_vae, load_transformer
from easel.harness.random_models import FAMILIES, build_random_clip, build_random_model, build_random_vae


@cache  # ComfyUI would rebuild a model whenever a different graph ran in between
def load_checkpoint(name: str) -> tuple[Any, Any, Any]:
    if name in FAMILIES:
        return build_random_model(name), build_random_clip(name), build_random_vae(name)
    if name == "qwen21":
        checkpoint = build_editing_checkpoint(name)
        checkpoint.model.set_model_sampler_pre_cfg_function(restrict_edit_to_center)
        return checkpoint.model, checkpoint.clip, checkpoint.vae
    if name == "transformer":
        return load_transformer(), WordEncoder(), load_packed_vae()
    clip = loading.load_clip(folder_paths.get_folder_paths("embeddings"))
    return loading.load_model(name == "multi view"), clip, loading.load_vae()


async def wait_for_history(request: web.Request) -> web.Response:
    """Respond with a run's history once it exists. Polling over HTTP instead would use 10% of the CPU."""
    while not (history := PromptServer.instance.prompt_queue.get_history(request.match_info["run"])):
        await asyncio.sleep(0.02)
    return web.json_response(history)


def build_loader_schema(name: str, model_selector: io.Input) -> io.Schema:
    outputs = [io.Model.Output(), io.Clip.Output(), io.Vae.Output()]
    return io.Schema(f"EaselTest_{name}", inputs=[model_selector], outputs=outputs)


class LoadMiniature(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_loader_schema("LoadMiniature", io.Boolean.Input("multi_view", default=False))

    @classmethod
    def execute(cls, multi_view: bool) -> io.NodeOutput:
        return io.NodeOutput(*load_checkpoint("multi view" if multi_view else "miniature"))


class RandomModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_loader_schema("RandomModel", io.Combo.Input("family", list(FAMILIES)))

    @classmethod
    def execute(cls, family: str) -> io.NodeOutput:
        return io.NodeOutput(*load_checkpoint(family))


class InstructionModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_loader_schema(
            "InstructionModel", io.Combo.Input("name", [*INSTRUCTION_MODELS, "transformer", "qwen21"])
        )

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(*(build_instruction_model if name in INSTRUCTION_MODELS else load_checkpoint)(name))


class LoadMiniatureControlNet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("EaselTest_LoadMiniatureControlNet", inputs=[], outputs=[io.ControlNet.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(loading.load_controlnet())


class SimulatedEditor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Image.Input("image"), io.Custom("EASEL_STAGING").Input("staging", optional=True)]
        return io.Schema("EaselTest_SimulatedEditor", inputs=inputs, outputs=[io.Image.Output()])

    @classmethod
    def execute(cls, image: Any, staging: Any = None) -> io.NodeOutput:
        from easel.harness.simulated_editor import simulate_edit  # lazy: it imports the pack's nodes again

        return io.NodeOutput(simulate_edit(image[0], staging and torch.from_numpy(staging[0].canvas_alpha))[None])


class LogPasses(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("EaselTest_LogPasses", inputs=[io.Model.Input("model")], outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        def log_pass(step: dict[str, Any]) -> Any:
            logging.warning("The model ran")
            return step["denoised"]

        model = model.clone()
        model.set_model_sampler_post_cfg_function(log_pass)
        return io.NodeOutput(model)


class CompareReferenceSize(io.ComfyNode):
    """Ends the run at its first forward pass, with an error that compares the latent with the first reference."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            "EaselTest_CompareReferenceSize", inputs=[io.Model.Input("model")], outputs=[io.Model.Output()]
        )

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        def compare_sizes(_: object, step: dict[str, Any]) -> Any:
            size, reference_size = (list(latent.shape[-2:]) for latent in (step["input"], step["c"]["ref_latents"][0]))
            raise ValueError(f"The sizes {'match' if size == reference_size else 'differ'}: {size}, {reference_size}")

        model = model.clone()
        model.set_model_unet_function_wrapper(compare_sizes)
        return io.NodeOutput(model)


class StubNodesExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            LoadMiniature,
            RandomModel,
            InstructionModel,
            LoadMiniatureControlNet,
            SimulatedEditor,
            LogPasses,
            CompareReferenceSize,
        ]


def comfy_entrypoint() -> StubNodesExtension:
    PromptServer.instance.routes.get("/easel_test/finished/{run}")(wait_for_history)
    gc.freeze()  # ComfyUI collects garbage after each run; this excludes the imported modules from the scan
    return StubNodesExtension()
