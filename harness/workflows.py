"""The shipped workflows converted to API-format graphs, so that tests run the files that users open."""

import json
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import comfyui_version
import torch
from comfy_api.latest import InputImpl, Types
from packaging.version import Version

from .images import open_image, to_pil_image, to_tensor
from .miniature.loading import WEIGHTS_DIRECTORY
from .miniature.render import PANEL_SIZE
from .server import ROOT, Graph, Server

WORKFLOWS_DIRECTORY = ROOT / "workflows"
BLUEPRINTS_DIRECTORY = ROOT / "subgraphs"
TEMPLATE_NAMES = sorted(path.stem for path in WORKFLOWS_DIRECTORY.glob("*.json"))
NUMBERED_TEMPLATE_NAMES = [name for name in TEMPLATE_NAMES if name[0].isdigit()]
# By loader type, the index of the stub loader's output that replaces the loader's first output.
LOADER_OUTPUT_OFFSETS = {
    "CheckpointLoaderSimple": 0,
    "UNETLoader": 0,
    "CLIPLoader": 1,
    "DualCLIPLoader": 1,
    "VAELoader": 2,
    "ControlNetLoader": 0,
}
BYPASS_MODE = 4  # a node's `mode` in a saved workflow
WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
DYNAMIC_COMBO_TYPE = "COMFY_DYNAMICCOMBO_V3"  # such as Save Video's codec
# The templates on Qwen Image 2.1, each with the same job on a model that the oldest supported ComfyUI has.
QWEN21_COUNTERPARTS = {
    "3-fill-with-qwen": "method-fill-with-qwen-2509",
    "5-edit-with-qwen": "method-edit-with-qwen-2509",
    "7-product-on-your-photo": "method-product-on-photo-sd2",
    "8-product-in-a-new-scene": "method-ipm-scene-sd2",
    "9-extend-a-photo": "method-ipm-extend-sd2",
}
# Templates with a feature that the oldest supported ComfyUI lacks, and the version that their notes must name.
MINIMUM_HOST_VERSIONS = {"2-remove-from-clip": "0.34", "method-freeinv-clip": "0.34"}  # the `color_space` sockets
MINIMUM_HOST_VERSIONS |= dict.fromkeys(QWEN21_COUNTERPARTS, "0.37")


def read_template(name: str) -> Any:
    return json.loads((WORKFLOWS_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def is_fully_supported(name: str) -> bool:
    """Return whether this ComfyUI version has every feature of the template `name`."""
    return Version(comfyui_version.__version__) >= Version(MINIMUM_HOST_VERSIONS.get(name, "0"))


def is_runnable(name: str) -> bool:
    """Return whether this ComfyUI version has every node of the template `name`."""
    return name not in QWEN21_COUNTERPARTS or is_fully_supported(name)


def load_graph(server: Server, name: str, enable_bypassed: bool = False) -> Graph:
    """Return the template's API graph. Bypassed loaders and their links are left out, unless `enable_bypassed`."""
    workflow = read_template(name)
    nodes = {node["id"]: node for node in workflow["nodes"] if enable_bypassed or node["mode"] != BYPASS_MODE}
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"] if link[1] in nodes}
    return {
        str(node["id"]): {
            "class_type": node["type"],
            "_meta": {"title": node.get("title", node["type"])},
            "inputs": parse_widget_values(server.schemas[node["type"]], node.get("widgets_values", []))
            | resolve_links(server.schemas[node["type"]], node["inputs"], sources),
        }
        for node in nodes.values()
        if node["type"] != "MarkdownNote"
    }


def resolve_links(
    schema: dict[str, Any], sockets: list[dict[str, Any]], sources: dict[int, list[Any]]
) -> dict[str, list[Any]]:
    """Return the links by input name. As in the front end, a link to a widget that `schema` lacks is dropped."""
    declared = {name for names in schema["input_order"].values() for name in names}
    return {
        socket["name"]: sources[socket["link"]]
        for socket in sockets
        if socket["link"] in sources and (socket["name"] in declared or "widget" not in socket)
    }


def parse_widget_values(schema: dict[str, Any], saved_values: list[Any]) -> dict[str, Any]:
    values, remaining = {}, iter(saved_values)
    for group, names in schema["input_order"].items():
        for name in names if group != "hidden" else ():
            input_type, *options = schema["input"][group][name]
            if isinstance(input_type, list) or input_type in WIDGET_TYPES:
                # As in the front end, a widget that a later ComfyUI has added takes its default.
                values[name] = next(remaining, options[0].get("default") if options else None)
                if options and options[0].get("control_after_generate"):
                    next(remaining)
            elif input_type == "IMAGECOMPARE":  # required by the server, but never saved in a workflow
                values[name] = ""
            elif input_type == DYNAMIC_COMBO_TYPE and group == "required":
                values[name] = next(remaining)
                (selected_option,) = (option for option in options[0]["options"] if option["key"] == values[name])
                values |= {f"{name}.{nested}": next(remaining) for nested in selected_option["inputs"]["required"]}
    return values


def run_and_load_image(server: Server, graph: Graph) -> torch.Tensor:
    (output_path,) = server.run(graph)
    return to_tensor(open_image(output_path))


def find_node_id(graph: Graph, title: str) -> str:
    """Return the id of the only node titled `title`. An untitled node's title is its class type."""
    (node_id,) = (candidate_id for candidate_id, node in graph.items() if node["_meta"]["title"] == title)
    return node_id


def set_inputs(graph: Graph, title: str, **inputs: Any) -> None:
    graph[find_node_id(graph, title)]["inputs"].update(inputs)


def set_input_image(server: Server, graph: Graph, title: str, pixels: torch.Tensor) -> None:
    to_pil_image(pixels).save(server.base_directory / "upload.png", compress_level=1)
    set_inputs(graph, title, image=server.upload(server.base_directory / "upload.png"))


def set_input_video(server: Server, graph: Graph, frames: torch.Tensor, audio: Any = None) -> Path:
    """Save `frames` at 12 fps as the input of the node titled "Clip", and return the file's path."""
    video = Types.VideoComponents(images=frames, frame_rate=Fraction(12), audio=audio)
    InputImpl.VideoFromComponents(video).save_to(str(file := server.base_directory / "input" / "clip.mp4"))
    set_inputs(graph, "Clip", file=file.name)
    return file


def replace_loaders(graph: Graph, stub_loaders: Mapping[str, tuple[str, dict[str, Any]]]) -> None:
    """Relink the outputs of `graph`'s loaders to `stub_loaders`, which maps loader types to (type, widgets)."""
    for node in list(graph.values()):
        for link in (value for value in node["inputs"].values() if isinstance(value, list)):
            if (source_type := graph[link[0]]["class_type"]) in stub_loaders:
                stub_type, inputs = stub_loaders[source_type]
                stub_id = stub_type.removeprefix("EaselTest_")
                graph[stub_id] = {"class_type": stub_type, "inputs": inputs, "_meta": {"title": stub_id}}
                link[:] = stub_id, LOADER_OUTPUT_OFFSETS[source_type] + link[1]


def use_stub_loader(graph: Graph, stub_name: str, **inputs: Any) -> None:
    replace_loaders(
        graph, dict.fromkeys(LOADER_OUTPUT_OFFSETS.keys() - {"ControlNetLoader"}, (f"EaselTest_{stub_name}", inputs))
    )


def use_miniature(server: Server, graph: Graph, multi_view: bool = False) -> None:
    use_stub_loader(graph, "LoadMiniature", multi_view=multi_view)
    tokens = WEIGHTS_DIRECTORY / f"miniature-{'multi-view' if multi_view else 'refill'}.safetensors"
    set_inputs(graph, "Easel_LeftRefillPrompt", tokens=server.add_model("embeddings", tokens))
    set_inputs(graph, "Easel_StitchCanvas", panel_size=PANEL_SIZE)
