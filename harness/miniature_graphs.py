"""The templates configured for the miniature, with images and prompts from its training distribution."""

from dataclasses import replace

import torch

from .miniature.edits import make_held_out_edit, render_panning_video
from .miniature.examples import make_controlnet_case, make_held_out_cases, make_held_out_square_case
from .miniature.products import Product, make_held_out_product
from .miniature.render import PANEL_SIZE, render_scene
from .miniature.scenes import FIRST_HELD_OUT_SEED
from .server import Graph, Server
from .workflow_overrides import FILE_OVERRIDES, MINIATURE_LOADER, TRANSFORMER_LOADER, load_reduced_graph
from .workflows import find_node_id, set_input_image, set_input_video, set_inputs

SAMPLING_STEPS = 16


def pack_mask_as_alpha(image: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return `image` as RGBA with alpha = 1 - `mask`, as ComfyUI's mask editor stores it."""
    return torch.cat([image, 1 - mask[..., None]], -1)


def render_empty_scene(product: Product) -> torch.Tensor:
    negligible_solid = replace(product.scene.solids[0], size=1e-3)
    return render_scene(
        replace(product.scene, solids=(negligible_solid,), knob=None), make_held_out_edit(0).camera, 408, 480
    )[0]


def build_miniature_graph(server: Server, name: str) -> Graph:
    uses_reference_latents = "fill-with" in name
    loader = TRANSFORMER_LOADER if uses_reference_latents else MINIATURE_LOADER
    graph, seed = load_reduced_graph(server, name, PANEL_SIZE, SAMPLING_STEPS, loader), sum(name.encode())
    fill_case, edit_case, product = make_held_out_cases(1, seed), make_held_out_edit(0), make_held_out_product(1)
    target, mask, reference = fill_case.target[0], fill_case.mask[0], fill_case.reference[0]
    images = {"Picture": edit_case.source_image, "Photo": edit_case.source_image, "Subject": product.cutout_rgba[0]}
    images["Background"] = render_empty_scene(product)
    if "controlnet" in name:
        target, mask, reference, images["Hint"] = make_controlnet_case(FIRST_HELD_OUT_SEED)
    if uses_reference_latents:
        target, mask, reference = (batch[0] for batch in make_held_out_square_case(seed, 1))
    if "paste-in" in name:
        target = torch.lerp(target, target.mean(-1, keepdim=True), 0.6 * fill_case.subject[0, ..., None])
    else:
        target = target.where(mask[..., None] == 0, 0.5)
    images |= {"Target": pack_mask_as_alpha(target, mask), "Reference": reference, "Reference 2": reference}
    prompts: dict[str, object] = {"source_text": edit_case.scene.caption, "edited_text": edit_case.edited_scene.caption}
    widgets: dict[str, dict[str, object]] = {
        "Easel_EditPrompts": prompts,
        "CLIPTextEncode": {"text": edit_case.scene.caption},
        "Scene": {"text": (edit_case if "extend" in name else product).scene.caption},
        "Prompt": {"text": product.scene.caption},
        "Texture": {"text": product.scene.caption},
        "Easel_PlaceSubject": {} if "extend" in name else {"scale": 0.4, "y": 0.6},
        "Easel_TrainIPM": {"size": 64},
        "Easel_LoadScenes": {"panel_size": 64},
        "Easel_Orbit": {"views": 4},
    }
    # The miniatures were not trained on instructions or on prompts that describe two images.
    if uses_reference_latents:
        widgets["Easel_LeftRefillSampler"] = {"show": "references", "cfg": 1}
    elif name.endswith(("sdxl", "flux-fill")):
        widgets["Easel_LeftRefillPrompt"] = {"tokens": FILE_OVERRIDES["Easel_LeftRefillPrompt", "tokens"], "text": ""}
    elif name.endswith("flux"):
        widgets["Easel_FreeInvKSampler"] = {"cfg": 4, "editor": "plug_and_play"}
    for node in list(graph.values()):
        title = node["_meta"]["title"]
        if title in widgets:
            set_inputs(graph, title, **widgets[title])
        elif title in images and node["class_type"] == "LoadImage":
            set_input_image(server, graph, title, images[title])
        elif title == "Clip":
            set_input_video(server, graph, render_panning_video(edit_case, 2)[0])
    if "attention" in name:
        set_inputs(graph, "SaveImage", images=[find_node_id(graph, "Easel_LeftRefillAttention"), 1])
    return graph
