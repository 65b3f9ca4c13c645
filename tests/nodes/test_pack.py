"""The pack as ComfyUI loads it, and the import layering of its packages."""

import ast
import asyncio
import json
import re
import socket
import sys
from importlib.util import resolve_name
from itertools import permutations
from pathlib import Path

import execution
import nodes as stock
import pytest

from easel import ROOT
from easel.harness.token_training import redirect_comfyui_directories
from easel.nodes.aliases import SEARCH_ALIASES

# The signatures that saved workflows depend on. Change it only to add a node, or an input or output at the end of one.
RECORDED_SIGNATURES = json.loads((ROOT / "tests" / "nodes" / "schemas.json").read_text(encoding="utf-8"))
PARAMETRIZE_NODE_IDS = pytest.mark.parametrize("node_id", RECORDED_SIGNATURES)
# Highest first. A layer may import only from itself and from those after it.
PACK_LAYERS = ["nodes", "training", "samplers", "attention", "embeddings", "families", "imaging", "storage"]
IMAGING_LAYERS = ["pipelines", "synthesis", "registration", "photometric", "core"]
PIPELINES = sorted(path.parent.name for path in ROOT.glob("imaging/pipelines/*/__init__.py"))
METHODS = ["freeinv", "ipm", "leftrefill"]


@pytest.fixture(scope="module")
def node_classes(tmp_path_factory):
    """The node mappings after loading a pack with its own StitchCanvas, and Easel under a non-identifier name."""
    custom_nodes_directory = tmp_path_factory.mktemp("custom_nodes")
    (custom_nodes_directory / "other.py").write_text(
        "class StitchCanvas: pass\nNODE_CLASS_MAPPINGS = {'StitchCanvas': StitchCanvas}"
    )
    (custom_nodes_directory / "Easel v0.1 (copy)").symlink_to(ROOT)
    with pytest.MonkeyPatch.context() as patch, redirect_comfyui_directories(custom_nodes_directory):
        patch.setattr(stock, "NODE_CLASS_MAPPINGS", {})
        for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect"), (socket.socket, "sendto")):
            patch.setattr(owner, name, lambda *_, **__: pytest.fail("loading used the network"))
        for pack in ("other.py", "Easel v0.1 (copy)"):
            assert asyncio.run(stock.load_custom_node(str(custom_nodes_directory / pack))) is True
        return stock.NODE_CLASS_MAPPINGS


def get_inputs(node):
    groups = node.INPUT_TYPES()
    return groups["required"] | groups.get("optional", {})


def format_signature(node):
    """Serialize the inputs and outputs of `node`. A seed's control is a widget too, and shifts the later ones."""
    required = node.INPUT_TYPES()["required"]
    inputs = [
        f"{name}{'' if name in required else '?'}:{socket_type}"
        f"{'+control' * bool(options.get('control_after_generate'))}"
        for name, (socket_type, options) in get_inputs(node).items()
    ]
    return " ".join([*inputs, "->", *node.RETURN_TYPES])


def test_pack_registers_recorded_nodes_without_name_collision(node_classes):
    assert set(node_classes) == {"StitchCanvas", *RECORDED_SIGNATURES}
    assert node_classes["StitchCanvas"] is not node_classes["Easel_StitchCanvas"]


def test_loading_imports_no_development_package(node_classes):
    package = node_classes["Easel_StitchCanvas"].__module__.removesuffix(".nodes.fill.canvas")
    subpackages = {
        name.removeprefix(f"{package}.").partition(".")[0] for name in sys.modules if name.startswith(f"{package}.")
    }
    assert "nodes" in subpackages
    assert not subpackages & {"harness", "tests", "benchmarks"}


@PARAMETRIZE_NODE_IDS
def test_node_signature_matches_recorded_schema(node_classes, node_id):
    assert format_signature(node_classes[node_id]) == RECORDED_SIGNATURES[node_id]


@PARAMETRIZE_NODE_IDS
def test_every_input_has_tooltip(node_classes, node_id):
    assert all(options["tooltip"] for _, options in get_inputs(node_classes[node_id]).values())


@PARAMETRIZE_NODE_IDS
def test_node_has_help_page(node_id):
    assert len(re.findall(r"\w+", (ROOT / "web" / "docs" / f"{node_id}.md").read_text(encoding="utf-8"))) > 30


@PARAMETRIZE_NODE_IDS
def test_node_appears_in_a_workflow(node_id):
    assert any(f'"type": "{node_id}"' in path.read_text(encoding="utf-8") for path in ROOT.glob("workflows/*.json"))


def test_edit_sampler_cannot_diverge_from_inversion_schedule(node_classes):
    assert not get_inputs(node_classes["Easel_FreeInvKSampler"]).keys() & {"steps", "seed", "scheduler", "sampler_name"}
    assert set(get_inputs(node_classes["Easel_FreeInvInvert"])["solver"][1]["options"]) == {"lookahead", "ddim"}


@PARAMETRIZE_NODE_IDS
def test_node_has_search_aliases(node_classes, node_id):
    assert node_classes[node_id].GET_NODE_INFO_V1()["search_aliases"] == SEARCH_ALIASES[node_id.removeprefix("Easel_")]


def test_categories_match_menu_layout(node_classes):
    menus = {node_classes[name].CATEGORY for name in RECORDED_SIGNATURES}
    assert menus == {f"Easel/{menu}" for menu in ("Fill", "Scene", "Edit", "Views", "Train", "Patches")}


def test_missing_opencv_and_kornia_loads_nodes_and_reports_install_command(tmp_path, monkeypatch):
    (tmp_path / "bare").symlink_to(ROOT)
    monkeypatch.setattr(stock, "NODE_CLASS_MAPPINGS", {"SaveImage": stock.SaveImage, "EmptyImage": stock.EmptyImage})
    for name in ("cv2", "kornia", *(name for name in sys.modules if name.startswith("kornia."))):
        monkeypatch.setitem(sys.modules, name, None)
    with redirect_comfyui_directories(tmp_path):
        assert asyncio.run(stock.load_custom_node(str(tmp_path / "bare"))) is True
    assert stock.NODE_CLASS_MAPPINGS.keys() > RECORDED_SIGNATURES.keys()
    graph = {
        "1": {"class_type": "EmptyImage", "inputs": {"width": 64, "height": 64, "batch_size": 1, "color": 0}},
        "2": {"class_type": "Easel_PasteEdit", "inputs": {"original": ["1", 0], "result": ["1", 0]}},
        "3": {"class_type": "SaveImage", "inputs": {"images": ["2", 0], "filename_prefix": "a"}},
    }
    is_valid, *errors = asyncio.run(execution.validate_prompt("id", graph, None))
    assert not is_valid
    assert "pip install opencv-python-headless" in str(errors)


def list_imports(directory):
    """Return (file, absolute dotted name, is_relative) for each name that the Python files in `directory` import."""
    paths = sorted((ROOT / directory).rglob("*.py"))
    assert paths, f"{directory} has no Python files"
    imports = []
    for path in paths:
        file = path.relative_to(ROOT)
        package = ".".join(("easel", *file.parent.parts))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imports += [(file.as_posix(), alias.name, False) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                imports += [(file.as_posix(), f"{module}.{alias.name}", node.level > 0) for alias in node.names]
    return imports


def is_in_package(name, package):
    return f"{name}.".startswith(f"{package}.")


def find_disallowed_imports(directory, scope, allowed_children=()):
    """Return (file, name) for each import in `directory` from package `scope`, except from its `allowed_children`."""
    return [
        (file, name)
        for file, name, _ in list_imports(directory)
        if is_in_package(name, scope)
        if not any(is_in_package(name, f"{scope}.{child}") for child in allowed_children)
    ]


@pytest.mark.parametrize("layer", PACK_LAYERS[:-1])
def test_pack_imports_are_relative(layer):
    absolute_imports = [(file, name) for file, name, is_relative in list_imports(layer) if not is_relative]
    assert [(file, name) for file, name in absolute_imports if is_in_package(name, "easel")] == []


@pytest.mark.parametrize("layer", PACK_LAYERS[:-1])
def test_pack_layer_imports_no_higher_layer(layer):
    assert find_disallowed_imports(layer, "easel", PACK_LAYERS[PACK_LAYERS.index(layer) :]) == []


@pytest.mark.parametrize("layer", IMAGING_LAYERS)
def test_imaging_layer_imports_no_higher_layer(layer):
    allowed_layers = IMAGING_LAYERS[IMAGING_LAYERS.index(layer) :]
    assert find_disallowed_imports(f"imaging/{layer}", "easel.imaging", allowed_layers) == []


def test_every_imaging_module_belongs_to_a_layer():
    children = {path.relative_to(ROOT / "imaging").parts[0] for path in (ROOT / "imaging").rglob("*.py")}
    assert children == {"__init__.py", *IMAGING_LAYERS}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_pipeline_imports_no_other_pipeline(pipeline):
    assert find_disallowed_imports(f"imaging/pipelines/{pipeline}", "easel.imaging.pipelines", [pipeline]) == []


def test_imaging_imports_no_comfyui_module():
    comfyui_modules = {path.stem for path in Path(stock.__file__).parent.iterdir()}
    assert [
        (file, name) for file, name, _ in list_imports("imaging") if name.partition(".")[0] in comfyui_modules
    ] == []


@pytest.mark.parametrize(("method", "other_method"), list(permutations(METHODS, 2)))
def test_sampler_imports_no_other_method(method, other_method):
    assert find_disallowed_imports(f"samplers/{method}", f"easel.samplers.{other_method}") == []


@pytest.mark.parametrize(
    ("directory", "package"), [("harness", "tests"), ("harness", "benchmarks"), ("tests", "benchmarks")]
)
def test_development_package_imports_no_higher_package(directory, package):
    assert find_disallowed_imports(directory, f"easel.{package}") == []


@pytest.mark.parametrize("directory", ["harness", "tests/nodes"])
def test_import_check_detects_relative_and_absolute_imports(directory):
    assert find_disallowed_imports(directory, "easel.nodes")
