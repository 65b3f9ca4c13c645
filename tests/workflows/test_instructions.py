"""The instruction-based editing templates, queued on a ComfyUI server."""

import pytest
import torch

from easel.harness.images import load_stereo_motorcycle
from easel.harness.miniature_graphs import pack_mask_as_alpha
from easel.harness.server import GraphError
from easel.harness.workflow_overrides import get_stub_loaders, load_reduced_graph, select_stub_loader
from easel.harness.workflows import (
    TEMPLATE_NAMES,
    find_node_id,
    load_graph,
    replace_loaders,
    run_and_load_image,
    set_input_image,
    set_inputs,
)

REFERENCE_TEMPLATE_NAMES = [name for name in TEMPLATE_NAMES if select_stub_loader(name)[0].endswith("InstructionModel")]


@pytest.mark.parametrize(
    "name",
    [
        "5-edit-with-qwen",
        "method-edit-with-qwen-2509",
        "method-masked-edit-qwen",
        "6-edit-with-klein",
        "method-masked-edit-klein",
    ],
)
def test_instruction_edit_changes_only_the_edited_region(server, name):
    """The stub model blurs its whole input and writes noise in the center."""
    image, mask = load_stereo_motorcycle()[0][:, :, 120:620], torch.zeros(1, 500, 500)
    mask[:, 200:300, 200:300] = "masked" in name
    graph = load_reduced_graph(server, name, side_length=1024, steps=1)
    set_input_image(server, graph, "Target" if "masked" in name else "Picture", pack_mask_as_alpha(image, mask)[0])
    change_mask = (run_and_load_image(server, graph)[None] != image).any(-1)[0]
    assert change_mask[230:270, 230:270].float().mean() > 0.9
    change_mask[150:350, 150:350] = False
    assert not change_mask.any()


@pytest.mark.parametrize("name", ["5-edit-with-qwen", "6-edit-with-klein"])
def test_instruction_edit_preserves_alpha(server, name):
    image, alpha = load_stereo_motorcycle()[0][:, :, 120:620], torch.zeros(1, 500, 500, 1)
    alpha[:, 100:400, 100:400] = 1
    graph = load_reduced_graph(server, name, side_length=512, steps=1)
    set_input_image(server, graph, "Picture", torch.cat([image, alpha], -1)[0])
    result = run_and_load_image(server, graph)[None]
    assert result[..., 3:].equal(alpha)
    assert (result[..., :3] != image).any(-1)[0, 230:270, 230:270].float().mean() > 0.9


@pytest.mark.parametrize("name", ["method-masked-edit-qwen", "method-masked-edit-klein"])
def test_masked_edit_changes_each_of_two_distant_regions(server, name):
    image, mask = load_stereo_motorcycle()[0], torch.zeros(1, 500, 741)
    mask[:, 100:130, 100:130], mask[:, 370:400, 600:630] = 1, 1
    graph = load_reduced_graph(server, name, side_length=128, steps=1)
    set_input_image(server, graph, "Target", pack_mask_as_alpha(image, mask)[0])
    change = (run_and_load_image(server, graph)[None] - image).abs().amax(-1)[0]
    assert min(change[110:120, 110:120].mean(), change[380:390, 610:620].mean()) > 0.05
    assert not change[200:300].any()


def load_size_comparison_graph(server, name):
    """Return the template at its shipped sizes, on a 4:3 image, with a model that reports its input sizes."""
    graph = load_graph(server, name)
    replace_loaders(graph, get_stub_loaders(name))
    image, mask = load_stereo_motorcycle()[0][:, :480, :640], torch.zeros(1, 480, 640)
    mask[:, 150:300, 150:450] = 1
    for title, pixels in {"Picture": image, "Target": pack_mask_as_alpha(image, mask)}.items():
        if any(node["_meta"]["title"] == title for node in graph.values()):
            set_input_image(server, graph, title, pixels[0])
    loader_link = [find_node_id(graph, "InstructionModel"), 0]
    for node in graph.values():
        node["inputs"] |= {"model": ["compare", 0]} if node["inputs"].get("model") == loader_link else {}
    inputs = {"model": loader_link}
    graph["compare"] = {"class_type": "EaselTest_CompareReferenceSize", "inputs": inputs, "_meta": {"title": "Compare"}}
    return graph


@pytest.mark.parametrize("name", REFERENCE_TEMPLATE_NAMES)
def test_template_samples_at_its_first_references_size(server, name):
    with pytest.raises(GraphError, match="The sizes match"):
        server.run(load_size_comparison_graph(server, name))


def test_size_comparison_detects_a_reference_that_the_text_encoder_node_resized(server):
    graph = load_size_comparison_graph(server, "method-edit-with-qwen-2509")
    for title in ("Instruction", "Negative"):
        set_inputs(graph, title, vae=[find_node_id(graph, "InstructionModel"), 2])
    with pytest.raises(GraphError, match=r"The sizes differ: \[110, 147\], \[111, 148\]"):
        server.run(graph)
