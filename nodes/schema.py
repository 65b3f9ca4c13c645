"""Socket types, input builders and base classes that the node schemas share."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import get_type_hints

from comfy.samplers import KSampler
from comfy_api.latest import io

from ..families.presets import AUTO, AUTO_CFG
from ..families.schedule import TURBO
from ..imaging.core.opencv import cv2
from ..imaging.core.placement import PANEL_SIZE_MULTIPLE
from ..samplers.seeded import SEED_MODULUS
from .aliases import SEARCH_ALIASES

LayoutSocket = io.Custom("EASEL_LAYOUT")
PlacementSocket = io.Custom("EASEL_PLACEMENT")
StagingSocket = io.Custom("EASEL_STAGING")
TilingSocket = io.Custom("EASEL_TILING")
PolicySocket = io.Custom("EASEL_IPM_POLICY")
PicturesSocket = io.Custom("EASEL_PICTURES")
ScenesSocket = io.Custom("EASEL_SCENES")
InversionSocket = io.Custom("EASEL_INVERSION")


class OpenCVNode(io.ComfyNode):
    @classmethod
    def validate_inputs(
        cls,
        target: None = None,
        layout: None = None,
        original: None = None,
        scenes: None = None,
        staging: None = None,
        frames: None = None,
        placement: None = None,
        tiling: None = None,
    ) -> bool | str:
        """Report a missing OpenCV at queue time. ComfyUI shows the error only for inputs in this signature."""
        try:
            return bool(cv2.getVersionString())
        except ImportError as error:
            return str(error)


def build_schema(
    node: type, title: str, description: str, inputs: list[io.Input], outputs: list[io.Output], **flags: bool
) -> io.Schema:
    """Build the schema of `node`, where `title` is `Menu/Name`. The id's `Easel_` prefix avoids name collisions."""
    menu, name = title.split("/")
    aliases = SEARCH_ALIASES.get(node.__name__, [])
    identity = f"Easel_{node.__name__}", name, f"Easel/{menu}"
    return io.Schema(*identity, inputs, outputs, description=description, search_aliases=aliases, **flags)


def group_inputs(execute: Callable[..., io.NodeOutput]) -> Callable[..., io.NodeOutput]:
    """Decorate `execute` to build each dataclass parameter that is not an input from the inputs named as its fields."""
    group_types = {
        name: annotation
        for name, annotation in get_type_hints(execute).items()
        if isinstance(annotation, type) and is_dataclass(annotation)
    }

    def execute_with_groups(cls: type, **inputs: object) -> io.NodeOutput:
        for name in group_types.keys() - inputs.keys() - {"return"}:
            field_names = inputs.keys() & {field.name for field in fields(group_types[name])}
            inputs[name] = group_types[name](**{key: inputs.pop(key) for key in field_names})
        return execute(cls, **inputs)

    return execute_with_groups


def build_checkpoint_inputs(tooltip: str) -> list[io.Input]:
    clip_and_vae = io.Clip.Input("clip", tooltip="Its text encoder."), io.Vae.Input("vae", tooltip="Its VAE.")
    return [io.Model.Input("model", tooltip=tooltip), *clip_and_vae]


def build_layout_input() -> io.Input:
    return LayoutSocket.Input("layout", tooltip="From the Stitch Canvas that made the canvas.")


def build_seed_input() -> io.Input:
    return io.Int.Input(
        "seed", default=0, min=0, max=SEED_MODULUS - 1, control_after_generate=True, tooltip="Chooses the noise."
    )


def build_fixed_seed_input(tooltip: str) -> io.Input:
    """Build a `seed` that stays fixed. By default the front end changes it after each run, repeating long work."""
    return io.Int.Input("seed", default=0, min=0, max=2**32 - 1, control_after_generate=False, tooltip=tooltip)


def build_fraction_input(
    name: str, default: float, tooltip: str, minimum: float = 0.0, maximum: float = 1.0
) -> io.Input:
    return io.Float.Input(name, default=default, min=minimum, max=maximum, step=0.01, tooltip=tooltip)


def build_panel_size_input(tooltip: str) -> io.Input:
    return io.Int.Input(
        "panel_size", default=512, min=PANEL_SIZE_MULTIPLE, max=2048, step=PANEL_SIZE_MULTIPLE, tooltip=tooltip
    )


def build_cfg_input(default: float, tooltip: str, minimum: float = 0.0) -> io.Input:
    return io.Float.Input("cfg", default=default, min=minimum, max=30.0, step=0.1, tooltip=tooltip)


def build_auto_cfg_input(automatic_value: str) -> io.Input:
    return build_cfg_input(AUTO_CFG, f"How strongly the prompt pulls. -1 is automatic: {automatic_value}.", AUTO_CFG)


def build_guided_cfg_input(guided_cfg: float) -> io.Input:
    return build_auto_cfg_input(f"{guided_cfg:g}, or 1 on distilled and unknown models. `report` gives the value used")


def build_sampler_input(automatic_value: str) -> io.Input:
    return io.Combo.Input(
        "sampler_name", [AUTO, *KSampler.SAMPLERS], default=AUTO, tooltip=f"`auto` is {automatic_value}."
    )


def build_scheduler_input(automatic_value: str) -> io.Input:
    tooltip = f"`auto` is {automatic_value}. `{TURBO}` is for Qwen Image 2.1 Turbo."
    return io.Combo.Input("scheduler", [AUTO, *KSampler.SCHEDULERS, TURBO], default=AUTO, tooltip=tooltip)


def build_int_input(name: str, default: int, minimum: int, maximum: int, tooltip: str) -> io.Input:
    return io.Int.Input(name, default=default, min=minimum, max=maximum, tooltip=tooltip)
