"""Every template and blueprint in ComfyUI's front end, through a browser."""

import itertools

import pytest
from PIL import Image

from easel.harness.workflow_overrides import get_stub_loaders, get_widget_overrides
from easel.harness.workflows import BLUEPRINTS_DIRECTORY, NUMBERED_TEMPLATE_NAMES, TEMPLATE_NAMES, read_template

# Each blueprint is a subgraph of one template.
TEMPLATE_BY_BLUEPRINT = {
    "Easel - Fill from a reference": "4-fill-with-klein",
    "Easel - Remove, then paint": "method-aligned-fill-then-paint",
    "Easel - Paint a scene": "method-ipm-scene-sd2",
    "Easel - Edit by prompt": "method-freeinv",
}
EACH_BLUEPRINT = pytest.mark.parametrize("name", [path.stem for path in sorted(BLUEPRINTS_DIRECTORY.glob("*.json"))])
# A non-default value for every control of a blueprint, keyed by the inner node that must receive it.
SAMPLING_VALUES = {"seed": 7, "steps": 3, "cfg": 1.5}
CONTROL_VALUES = {
    "Easel - Fill from a reference": {
        "Easel_LeftRefillPrompt": {"text": "a red cube"},
        "Easel_StitchCanvas": {"panel_size": 128},
        "Easel_LeftRefillSampler": SAMPLING_VALUES | {"speed": "fast"},
    },
    "Easel - Remove, then paint": {
        "Easel_LeftRefillPrompt": {"tokens": "none", "text": "a red cube"},
        "Easel_LeftRefillSampler": SAMPLING_VALUES | {"speed": "fast"},
    },
    "Easel - Paint a scene": {
        "CLIPTextEncode": {"text": "a red cube"},
        "Easel_PlaceSubject": {"width": 128, "height": 96, "scale": 0.7, "x": 0.4, "y": 0.6},
        "Easel_IPMInitLatent": SAMPLING_VALUES,
    },
    "Easel - Edit by prompt": {
        "Easel_EditPrompts": {"source_text": "a red cube", "edited_text": "a blue cube"},
        "Easel_FreeInvInvert": {"steps": 3},
        "Easel_FreeInvKSampler": {"cfg": 1.5, "editor": "none", "preserve": 0.5},
    },
}


def strip_preview_widgets(node):
    """Return the class type and inputs of `node`, without the preview widgets that the front end adds."""
    inputs = {name: value for name, value in node["inputs"].items() if "preview" not in name and name != "compare_view"}
    return node["class_type"], inputs


def find_overlapping_nodes(boxes):
    return [
        (title, other_title)
        for (title, box), (other_title, other_box) in itertools.combinations(boxes, 2)
        if all(box[axis] < other_box[axis + 2] and other_box[axis] < box[axis + 2] for axis in (0, 1))
    ]


def run_reduced_graph(browser):
    browser.set_widgets(get_widget_overrides(browser.export_api_graph(), side_length=64, steps=2))
    queued_graph = browser.export_api_graph()
    result = min(browser.run(), key=lambda path: (path.suffix != ".png", "shadow" in path.name))
    assert result.suffix == ".mp4" or Image.open(result).convert("L").entropy() > 0.1
    return queued_graph, result


def test_template_browser_lists_the_numbered_templates_first(browser):
    assert browser.open_first_template() == TEMPLATE_NAMES
    assert browser.get_saved_widget_values().keys() == {
        node["id"] for node in read_template(NUMBERED_TEMPLATE_NAMES[0])["nodes"]
    }


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_template_opens_without_overlaps_runs_and_reloads_from_its_output(browser, name):
    browser.open_template(name)
    assert not browser.get_missing_node_types()
    assert not find_overlapping_nodes(browser.get_node_bounds())
    widgets = browser.get_saved_widget_values()
    for node in read_template(name)["nodes"]:
        saved_values = node.get("widgets_values", [])
        # A later ComfyUI may add widgets to the end of its own nodes.
        assert widgets[node["id"]][: None if node["type"].startswith("Easel_") else len(saved_values)] == saved_values

    browser.replace_loaders(get_stub_loaders(name))
    queued_graph, result = run_reduced_graph(browser)
    assert (result.suffix == ".mp4") == name.endswith("clip")
    browser.open_file(result)
    assert {node_id: strip_preview_widgets(node) for node_id, node in browser.export_api_graph().items()} == {
        node_id: strip_preview_widgets(queued_graph[node_id]) for node_id in queued_graph
    }


def find_first_node_id(graph, class_type):
    return next(node_id for node_id, node in graph.items() if node["class_type"].startswith(class_type))


def build_dependency_tree(graph, node_id):
    """Return the node `node_id` with its links replaced by their source nodes, recursively, so that no ids remain."""
    class_type, inputs = strip_preview_widgets(graph[node_id])
    links = {
        name: (build_dependency_tree(graph, link[0]), link[1])
        for name, link in inputs.items()
        if isinstance(link, list)
    }
    return class_type, inputs | links


def replace_with_blueprint(browser, name):
    """Add the blueprint `name` to its template, whose node ids collide with its own. Return the template's graph."""
    browser.open_template(TEMPLATE_BY_BLUEPRINT[name])
    browser.replace_loaders(get_stub_loaders(TEMPLATE_BY_BLUEPRINT[name]))
    template = browser.export_api_graph()
    model_id = find_first_node_id(template, "EaselTest_")
    image_id, *reference_ids = (node_id for node_id, node in template.items() if node["class_type"] == "LoadImage")
    links = {"model": [model_id, 0], "clip": [model_id, 1], "vae": [model_id, 2]}
    links |= {"image": [image_id, 0], "target": [image_id, 0], "mask": [image_id, 1]}
    for reference_id in reference_ids:
        links |= {"reference": [reference_id, 0], "cutout_mask": [reference_id, 1]}

    browser.add_from_search(name)
    browser.swap_in_subgraph(links)
    return template


@EACH_BLUEPRINT
def test_blueprint_is_searchable_and_equivalent_to_its_template(browser, name):
    template = replace_with_blueprint(browser, name)
    swapped_graph = browser.export_api_graph()
    assert any(":" in node_id for node_id in swapped_graph)  # the ids of a subgraph's nodes contain a colon
    assert build_dependency_tree(
        swapped_graph, find_first_node_id(swapped_graph, "SaveImage")
    ) == build_dependency_tree(template, find_first_node_id(template, "SaveImage"))
    run_reduced_graph(browser)


@EACH_BLUEPRINT
def test_blueprint_in_a_non_empty_graph_queues_its_control_values(browser, name):
    control_values = {control: value for inputs in CONTROL_VALUES[name].values() for control, value in inputs.items()}
    replace_with_blueprint(browser, name)
    assert browser.get_subgraph_controls().keys() == control_values.keys()

    browser.set_widgets(get_widget_overrides(browser.export_api_graph(), side_length=64, steps=2))
    for control, value in control_values.items():
        browser.set_subgraph_control(control, value)
    browser.run()
    queued_graph = browser.get_last_prompt()
    for class_type, expected in CONTROL_VALUES[name].items():
        inputs = queued_graph[find_first_node_id(queued_graph, class_type)]["inputs"]
        assert {control: inputs[control] for control in expected} == expected
