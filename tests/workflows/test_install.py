"""The main workflows outside the checkout, for each installation method."""

import contextlib
import re
import shutil
import subprocess
import tomllib

import pytest
import torch
from comfy_cli.file_utils import zip_files
from comfy_config.config_parser import extract_node_configuration
from scipy import ndimage

from easel import ROOT
from easel.harness.images import open_image, to_tensor
from easel.harness.server import run_server
from easel.harness.workflows import TEMPLATE_NAMES, load_graph, run_and_load_image, set_inputs, use_miniature


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The URL of a git repository whose only commit is the current working tree."""
    bare_repository = tmp_path_factory.mktemp("remote") / "easel.git"
    subprocess.run(["git", "init", "-q", "--bare", bare_repository], check=True)
    git = [
        "git",
        f"--git-dir={bare_repository}",
        f"--work-tree={ROOT}",
        "-c",
        "core.compression=0",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (
        ["add", "-A"],
        ["-c", "user.name=Test", "-c", "user.email=test@example.org", "commit", "-qm", "All"],
    ):
        subprocess.run([*git, *command], cwd=ROOT, check=True)
    return bare_repository.as_uri()


@pytest.fixture(scope="module")
def archive(repository, tmp_path_factory):
    """The directory that ComfyUI Manager unpacks from the archive that `comfy node publish` uploads."""
    temporary_directory = tmp_path_factory.mktemp("registry")
    subprocess.run(["git", "clone", "-q", repository, temporary_directory / "source"], check=True)
    with contextlib.chdir(temporary_directory / "source"):
        zip_files(temporary_directory / "node.zip")
    shutil.unpack_archive(
        temporary_directory / "node.zip", pack_directory := temporary_directory / "custom_nodes" / "comfyui-easel"
    )
    return pack_directory


def assert_sample_is_inpainted(server, graph, sample_name):
    target = to_tensor(open_image(server.base_directory / "input" / sample_name))
    change = (run_and_load_image(server, graph) - target[..., :3]).abs().amax(-1)
    mask = target[..., 3] < 1
    distant_mask = torch.from_numpy(ndimage.distance_transform_edt(~mask.numpy()) > 32)
    assert change[mask].mean() > 0.1
    assert change[distant_mask].max() < 0.02


def assert_installation_works(pack_directory):
    with run_server(pack_directory.parents[1]) as server:
        assert sorted(server.get("workflow_templates")[pack_directory.name]) == TEMPLATE_NAMES
        blueprint_names = {entry["name"] for entry in server.get("global_subgraphs").values()}
        assert blueprint_names >= {path.stem for path in ROOT.glob("subgraphs/*.json")}
        assert (pack_directory / "web" / "docs" / "Easel_StitchCanvas.md").is_file()
        assert_sample_is_inpainted(server, load_graph(server, "1-remove-from-photo"), "easel-rocket.png")
        graph = load_graph(server, "method-leftrefill")
        use_miniature(server, graph)
        set_inputs(graph, "Easel_LeftRefillSampler", steps=2)
        assert_sample_is_inpainted(server, graph, "easel-target.png")


def test_git_clone_works_under_any_directory_name(repository, tmp_path):
    pack_directory = tmp_path / "custom_nodes" / "Easel v0.3 (my copy)"
    subprocess.run(["git", "clone", "-q", repository, pack_directory], check=True)
    assert_installation_works(pack_directory)


def test_registry_archive_works(archive):
    assert_installation_works(archive)


def test_registry_archive_excludes_development_code_weights_and_flagged_calls(archive):
    assert not {path.name for path in archive.iterdir()} & {"tests", "harness", "benchmarks"}
    assert not list(archive.rglob("*.safetensors"))
    forbidden_pattern = re.compile(r"import_module|__import__|subprocess|os\.system|(?<![\w.])(eval|exec)\(")
    sources = list(archive.rglob("*.py"))
    assert archive / "train.py" in sources
    assert not [path for path in sources if forbidden_pattern.search(path.read_text(encoding="utf-8"))]


def test_pyproject_meets_the_registry_specification():
    config, project_table = (
        extract_node_configuration(ROOT),
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
    )
    assert re.fullmatch(r"[a-z]([._-]?[a-z\d]){0,48}", config.project.name)
    assert re.fullmatch(r"\d+\.\d+\.\d+", project_table["version"])
    assert (ROOT / project_table["license"]["file"]).is_file()
    assert f"## {project_table['version']}" in (ROOT / "CHANGELOG.md").read_text()
    assert config.project.urls.repository.startswith("https://")
    assert config.tool_comfy.publisher_id
    assert config.project.supported_comfyui_version == ">=0.30"
    assert project_table["dependencies"] == (ROOT / "requirements.txt").read_text().split()
