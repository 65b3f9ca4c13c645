"""The sampling part of ComfyUI's official editing templates, run through the stock nodes.

The values are those of comfyui-workflow-templates-json 0.1.169. Prompt rewriting and input resizing are omitted.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import nodes as stock
import torch

from .calls import Checkpoint, call_node

QWEN21_TURBO_SIGMAS = "1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568, 0"


class OfficialTemplate(NamedTuple):
    model_name: str  # a key of `EDITING_MODELS`
    steps: int
    cfg: float = 1.0
    scheduler: str = "simple"  # or the id of the node that outputs the sigmas

    @property
    def easel_scheduler(self) -> str:
        """The only widget value that is not always automatic: the turbo has the base model's architecture."""
        return "turbo" if self.scheduler == "ManualSigmas" else "auto"


OFFICIAL_TEMPLATES = {
    "image_qwen_image_2_1_image_edit": OfficialTemplate("qwen21", 25),
    "image_qwen_image_2_1_turbo_image_edit": OfficialTemplate("qwen21", 8, scheduler="ManualSigmas"),
    "image_minimax_h3_image_edit": OfficialTemplate("h3", 6),
    "image_ideogram_4_6_image_edit": OfficialTemplate("ideogram", 12, scheduler="Ideogram4Scheduler"),
    "image_moss_image_edit": OfficialTemplate("moss", 30, 4.0, "normal"),
    "image_flux3_klein_image_edit": OfficialTemplate("flux3", 50),
    "image_flux3_klein_distilled_image_edit": OfficialTemplate("flux3 distilled", 16),
    "image_fibo2_edit_dev_pe": OfficialTemplate("fibo2", 50, 5.0),
}


def call_stock_node(module_name: str, node_id: str, **inputs: Any) -> Any:
    """Execute a node of `comfy_extras`, imported by name because an older ComfyUI may lack it."""
    return call_node(getattr(import_module(f"comfy_extras.nodes_{module_name}"), node_id), **inputs)


def encode_official_prompts(model_name: str, checkpoint: Checkpoint, images: Sequence[torch.Tensor]) -> Any:
    """Return (positive, negative, empty latent of the first image's size) from the template's conditioning nodes."""
    clip, vae, text = checkpoint.clip, checkpoint.vae, checkpoint.text
    size = {"height": images[0].shape[1], "width": images[0].shape[2]}
    inputs = {"clip": clip, "vae": vae, "images": {f"image_{number}": image for number, image in enumerate(images, 1)}}
    if model_name == "qwen21":
        return call_stock_node("qwen", "TextEncodeQwenImage21", **inputs, prompt=text, negative_prompt="", resolution=0)
    if model_name == "fibo2":
        return call_stock_node("fibo2", "TextEncodeFibo2", **inputs, **size, prompt=text, negative_prompt="")
    if model_name == "h3":
        positive, latent = call_stock_node("minimax_h3", "MiniMaxH3ImageConditioning", **inputs, **size, prompt=text)
        return positive, call_node(stock.ConditioningZeroOut, conditioning=positive), latent
    if model_name == "moss":
        prompts = (
            call_stock_node(
                "moss_image", "TextEncodeMOSSImageEdit", **inputs, prompt=prompt, edit_format="Moss-Image-Edit"
            )
            for prompt in (text, "")
        )
        return *prompts, call_stock_node("flux", "EmptyFlux2LatentImage", **size)
    positive, negative = (call_node(stock.CLIPTextEncode, clip=clip, text=prompt) for prompt in (text, ""))
    inputs = {"vae": vae, "images": {f"image{index}": image for index, image in enumerate(images)}}
    inputs |= {"positive": positive, "negative": negative, "resolution": {"resolution": "keep resolution"}}
    return call_stock_node("edit_model", "ReferenceMultiLatent", **inputs)


def apply_official_patches(model_name: str, model: Any) -> Any:
    """Apply the template's model patch. MOSS skips layer 22, for which the narrow network's last layer stands."""
    if model_name == "moss":
        return call_stock_node("slg", "SkipLayerGuidanceDiTSimple", model=model, double_layers="", single_layers="1")
    return call_stock_node("qwen", "QwenImage21Cache", model=model) if model_name == "qwen21" else model


def compute_official_sigmas(template: OfficialTemplate, model: Any, height: int, width: int) -> Any:
    if template.scheduler == "ManualSigmas":
        return call_stock_node("custom_sampler", template.scheduler, sigmas=QWEN21_TURBO_SIGMAS)
    if template.scheduler == "Ideogram4Scheduler":
        widgets = {"steps": template.steps, "width": width, "height": height, "mu": 1.25, "std": 2.25, "alpha": 0.25}
        return call_stock_node("ideogram4", template.scheduler, **widgets)
    widgets = {"steps": template.steps}
    return call_stock_node("custom_sampler", "BasicScheduler", model=model, scheduler=template.scheduler, **widgets)


def sample_with_euler(model: Any, prompts: Sequence[Any], latent: Any, cfg: float, sigmas: Any, seed: int = 0) -> Any:
    inputs = {
        "noise": call_stock_node("custom_sampler", "RandomNoise", noise_seed=seed),
        "guider": call_stock_node(
            "custom_sampler", "CFGGuider", model=model, positive=prompts[0], negative=prompts[1], cfg=cfg
        ),
        "sampler": call_stock_node("custom_sampler", "KSamplerSelect", sampler_name="euler"),
    }
    return call_stock_node("custom_sampler", "SamplerCustomAdvanced", **inputs, sigmas=sigmas, latent_image=latent)[0][
        "samples"
    ]
