"""Workflows saved with Easel 0.3 and 0.5 load with the same inputs and outputs on the current nodes."""

import json
import tarfile
from contextlib import suppress
from copy import deepcopy

import pytest

from easel import ROOT
from easel.harness import workflows
from easel.harness.server import GraphError
from easel.harness.workflow_overrides import FILE_OVERRIDES


def read_archive(version):
    """Return the saved files and the API-format graphs of the release `version`, by "<version>-<workflow name>"."""
    with tarfile.open(ROOT / "tests" / "stored" / f"workflows-{version}.tar.xz") as archive:
        graphs = json.load(archive.extractfile("graphs.json"))
        files = {f"{version}-{name}": archive.extractfile(f"workflows/{name}.json").read() for name in graphs}
    return files, {f"{version}-{name}": graph for name, graph in graphs.items()}


FILES_0_3, GRAPHS_0_3 = read_archive("0.3")
FILES_0_5, GRAPHS_0_5 = read_archive("0.5")
RELEASED_FILES, RELEASED_GRAPHS = FILES_0_3 | FILES_0_5, GRAPHS_0_3 | GRAPHS_0_5
EACH_WORKFLOW = pytest.mark.parametrize("name", RELEASED_GRAPHS)


@pytest.fixture(scope="module")
def graphs(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("workflows")
    for name, content in RELEASED_FILES.items():
        (directory / f"{name}.json").write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workflows, "WORKFLOWS_DIRECTORY", directory)
        return {name: workflows.load_graph(server, name) for name in RELEASED_GRAPHS}


@EACH_WORKFLOW
def test_values_and_links_map_to_their_released_inputs(graphs, server, name):
    for node_id, released_node in RELEASED_GRAPHS[name].items():
        if released_node["class_type"].startswith("Easel_"):
            assert released_node["inputs"].items() <= graphs[name][node_id]["inputs"].items()
            # The server silently drops a link to an undeclared input.
            declared_inputs = server.schemas[released_node["class_type"]]["input"]
            assert (
                released_node["inputs"].keys()
                <= declared_inputs["required"].keys() | declared_inputs.get("optional", {}).keys()
            )


@EACH_WORKFLOW
def test_outputs_keep_their_released_indices(server, name):
    for node in json.loads(RELEASED_FILES[name])["nodes"]:
        if node["type"].startswith("Easel_"):
            saved_outputs = [(output["name"], output["type"]) for output in node["outputs"]]
            schema = server.schemas[node["type"]]
            assert (
                list(zip(schema["output_name"], schema["output"], strict=True))[: len(saved_outputs)] == saved_outputs
            )


@pytest.fixture(scope="module")
def empty_checkpoint(server, tmp_path_factory):
    """A checkpoint that passes the server's validation of the graph, then fails at the loader so that nothing runs."""
    (path := tmp_path_factory.mktemp("checkpoints") / "empty.safetensors").touch()
    yield server.add_model("checkpoints", path)
    (server.base_directory / "models" / "checkpoints" / path.name).unlink()


@EACH_WORKFLOW
def test_server_validates_the_released_workflow(server, graphs, empty_checkpoint, name):
    graph = deepcopy(graphs[name])
    for node in graph.values():
        for (class_type, widget), file in FILE_OVERRIDES.items():
            if class_type == node["class_type"] and node["inputs"][widget].endswith(".safetensors"):
                node["inputs"][widget] = file
    loader = "CheckpointLoaderSimple", {"ckpt_name": empty_checkpoint}
    controlnet_loader = {"ControlNetLoader": ("EaselTest_LoadMiniatureControlNet", {})}
    workflows.replace_loaders(graph, dict.fromkeys(workflows.LOADER_OUTPUT_OFFSETS, loader) | controlnet_loader)
    response = server.post("prompt", {"prompt": graph}).json()
    assert "prompt_id" in response, response
    assert not response["node_errors"], response
    with suppress(GraphError):
        server.wait_for_outputs(response)


@pytest.mark.parametrize("name", GRAPHS_0_3)
def test_front_end_loads_the_released_input_values(browser, tmp_path, name):
    (path := tmp_path / f"{name}.json").write_bytes(RELEASED_FILES[name])
    browser.open_file(path)
    assert not browser.get_missing_node_types()
    opened_graph = browser.export_api_graph()
    for node_id, released_node in RELEASED_GRAPHS[name].items():
        if released_node["class_type"].startswith("Easel_"):
            expected = released_node["inputs"]
            assert {input_name: opened_graph[node_id]["inputs"][input_name] for input_name in expected} == expected
