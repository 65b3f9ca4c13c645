"""Overrides that run any shipped workflow on the test models. Only models, tokens, sizes and step counts change."""

from typing import Any

import torch
from safetensors.torch import save_file

from ..samplers.ipm.policy import InputSpace, Policy, save_policy
from .miniature.loading import WEIGHTS_DIRECTORY, load_model
from .miniature.networks import CONTEXT_DIM
from .server import Graph, Server
from .token_training import TURNTABLE_LORA
from .workflows import LOADER_OUTPUT_OFFSETS, QWEN21_COUNTERPARTS, load_graph, replace_loaders

type StubLoader = tuple[str, dict[str, Any]]  # (node type on the test server, widget values)

MINIATURE_LOADER: StubLoader = "EaselTest_LoadMiniature", {"multi_view": False}
TRANSFORMER_LOADER: StubLoader = "EaselTest_InstructionModel", {"name": "transformer"}
QWEN21_LOADER: StubLoader = "EaselTest_InstructionModel", {"name": "qwen21"}
# The key is a word of the template's name.
LOADERS_BY_KEYWORD = {
    **{family: ("EaselTest_RandomModel", {"family": family}) for family in ("sdxl", "flux")},
    **{name: ("EaselTest_InstructionModel", {"name": name}) for name in ("qwen", "klein")},
}
FILE_OVERRIDES = {
    ("Easel_LeftRefillPrompt", "tokens"): "miniature-refill.safetensors",
    ("Easel_NovelViews", "tokens"): "miniature-turntable.safetensors",
    ("LoraLoaderModelOnly", "lora_name"): TURNTABLE_LORA.name,
    ("LoraLoader", "lora_name"): "style.safetensors",
    ("Easel_LoadIPMPolicy", "name"): "untrained.safetensors",
}


def add_test_files(server: Server) -> None:
    for token_file in WEIGHTS_DIRECTORY.glob("miniature-*"):
        server.add_model("embeddings", token_file)
    server.add_model("loras", TURNTABLE_LORA)
    key, generator = "lora_unet_middle_block_1_proj_out", torch.Generator().manual_seed(0)
    up, down = 0.1 * torch.randn(2, 128, 4, generator=generator)
    style_lora = {f"{key}.lora_up.weight": up.clone(), f"{key}.lora_down.weight": down.T.contiguous()}
    save_file(style_lora, server.base_directory / "models" / "loras" / "style.safetensors")
    policy = Policy(InputSpace.from_model(load_model(), torch.empty(CONTEXT_DIM)), 4)
    save_policy(policy, server.base_directory / "models" / "ipm_policies" / "untrained.safetensors")


def select_stub_loader(workflow: str) -> StubLoader:
    if workflow in QWEN21_COUNTERPARTS:
        return QWEN21_LOADER
    return next(
        (LOADERS_BY_KEYWORD[keyword] for keyword in workflow.split("-") if keyword in LOADERS_BY_KEYWORD),
        MINIATURE_LOADER,
    )


def get_stub_loaders(workflow: str, model: StubLoader | None = None) -> dict[str, StubLoader]:
    """Return the stub loader that replaces each type of stock loader in the template `workflow`."""
    return dict.fromkeys(LOADER_OUTPUT_OFFSETS, model or select_stub_loader(workflow)) | {
        "ControlNetLoader": ("EaselTest_LoadMiniatureControlNet", {})
    }


def get_widget_overrides(graph: Graph, side_length: int, steps: int) -> dict[str, dict[str, Any]]:
    """Return the widget values by node id that reduce `graph` to `side_length` pixels and `steps` steps."""
    return {
        node_id: get_input_overrides(node["class_type"], node["inputs"], side_length, steps)
        for node_id, node in graph.items()
    }


def get_input_overrides(node_type: str, inputs: dict[str, Any], side_length: int, steps: int) -> dict[str, Any]:
    """Return the overrides for one node's `inputs`.

    A non-square size becomes 2:1, and Restore Subject's output size stays larger than the generated image.
    """
    height = side_length * (2 if node_type == "Easel_RestoreSubject" else 1)
    size_overrides = {
        "panel_size": side_length,
        "size": side_length,
        "resolution": side_length,
        "megapixels": max(side_length**2 / 1024**2, 0.01),
        "steps": steps,
        "batch": 1,
    }
    size_overrides |= {"width": height * (1 if inputs.get("width") == inputs.get("height") else 2), "height": height}
    file_overrides = {
        name: file for (file_node_type, name), file in FILE_OVERRIDES.items() if file_node_type == node_type
    }
    widgets = {name: value for name, value in inputs.items() if not isinstance(value, list)}  # a list is a link
    # 0 and "none" disable a size or a file, but `steps`=0 selects the model's full step count.
    enabled = {name for name, value in widgets.items() if value not in (None, 0, "none") or name == "steps"}
    return {name: value for name, value in (size_overrides | file_overrides).items() if name in enabled}


def load_reduced_graph(
    server: Server, name: str, side_length: int, steps: int, model: StubLoader | None = None
) -> Graph:
    graph = load_graph(server, name)
    for node_id, widgets in get_widget_overrides(graph, side_length, steps).items():
        graph[node_id]["inputs"] |= widgets
    replace_loaders(graph, get_stub_loaders(name, model))
    return graph
