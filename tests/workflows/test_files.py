"""Static checks of the template and blueprint files."""

import json
import re
import tomllib

import pytest
from PIL import Image

from easel import ROOT
from easel.harness.workflows import (
    BLUEPRINTS_DIRECTORY,
    MINIMUM_HOST_VERSIONS,
    NUMBERED_TEMPLATE_NAMES,
    TEMPLATE_NAMES,
    WORKFLOWS_DIRECTORY,
    read_template,
)
from easel.nodes.samples import SAMPLES_DIRECTORY

EACH_TEMPLATE = pytest.mark.parametrize("name", TEMPLATE_NAMES)
REGISTRY_NAME = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["name"]
# These weights have no download: the step 1 template saves them under these names.
TRAINED_FILES = {"method-ipm-2-paint": "policy_001.safetensors", "method-turntable-2-turn": "turntable_001.safetensors"}


def get_note_text(workflow):
    ((note,),) = (node["widgets_values"] for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    return note


def test_templates_are_numbered_or_method_examples_and_have_thumbnails():
    assert [name.partition("-")[0] for name in TEMPLATE_NAMES] == [
        *"123456789",
        *["method"] * (len(TEMPLATE_NAMES) - len(NUMBERED_TEMPLATE_NAMES)),
    ]
    assert sorted(path.stem for path in WORKFLOWS_DIRECTORY.glob("*.jpg")) == TEMPLATE_NAMES


@EACH_TEMPLATE
def test_thumbnail_is_a_square_jpeg(name):
    thumbnail = Image.open(WORKFLOWS_DIRECTORY / f"{name}.jpg")
    assert thumbnail.format == "JPEG"
    assert thumbnail.width == thumbnail.height  # the template browser crops it to a square


@EACH_TEMPLATE
def test_note_is_short_and_references_only_existing_templates(name):
    note = get_note_text(read_template(name))
    assert len(note.split()) < 120
    assert set(re.findall(r"`((?:method|\d)-[\w-]+)`", note)) <= set(TEMPLATE_NAMES)


def test_notes_state_exactly_the_minimum_comfyui_versions():
    versions_in_notes = {
        name: re.findall(r"ComfyUI (\d+(?:\.\d+)+)", get_note_text(read_template(name))) for name in TEMPLATE_NAMES
    }
    expected = {name: [version] for name, version in MINIMUM_HOST_VERSIONS.items()}
    assert {name: versions for name, versions in versions_in_notes.items() if versions} == expected


@EACH_TEMPLATE
def test_each_node_is_inside_one_group(name):
    workflow = read_template(name)
    for node in workflow["nodes"]:
        (left, top), (width, height) = node["pos"], node["size"]
        groups = [group["bounding"] for group in workflow["groups"]]
        assert sum(x <= left <= x + w - width and y <= top <= y + h - height for x, y, w, h in groups) == 1


@EACH_TEMPLATE
def test_each_referenced_file_is_a_sample_a_download_or_a_training_output(name):
    workflow = read_template(name)
    for node in (node for node in workflow["nodes"] if node["type"] != "MarkdownNote"):
        urls = [link["url"] for link in node["properties"].get("models", [])]
        files = [value for value in node["widgets_values"] if re.search(r"^easel-|\.[a-z]\w+$", str(value))]
        download_files = [
            file for file in files if not (SAMPLES_DIRECTORY / file).exists() and file != TRAINED_FILES.get(name)
        ]
        assert [url.rpartition("/")[2] for url in urls] == download_files
        assert all(url in get_note_text(workflow) for url in urls)


@pytest.mark.parametrize(
    "path", sorted([*WORKFLOWS_DIRECTORY.glob("*.json"), *BLUEPRINTS_DIRECTORY.glob("*.json")]), ids=lambda p: p.stem
)
def test_each_node_has_its_packs_registry_id(path):
    """ComfyUI Manager uses `cnr_id` to offer Easel to a user who opens the workflow without it."""
    workflow = json.loads(path.read_text(encoding="utf-8"))
    (graph,) = workflow["definitions"]["subgraphs"] if path.parent == BLUEPRINTS_DIRECTORY else [workflow]
    for node in (node for node in graph["nodes"] if node["type"] != "MarkdownNote"):
        assert node["properties"]["cnr_id"] == (REGISTRY_NAME if node["type"].startswith("Easel_") else "comfy-core")
