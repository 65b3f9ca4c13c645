"""The files, headings, templates, nodes and commands that the docs refer to exist."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ALL_PAGES = [
    *MANUAL_PAGES,
    ROOT / "CHANGELOG.md",
    ROOT / "samples" / "README.md",
    *sorted((ROOT / "web" / "docs").glob("*.md")),
]
TEMPLATES = {path.stem: path for path in (ROOT / "workflows").glob("*.json")}
TEMPLATE_NAME_PATTERN = r"`((?:\d-[a-z]+|method)-[a-z0-9-]+)`"


def read_text(path):
    return path.read_text(encoding="utf-8")


def find_matches(pattern, pages):
    """Return (page, match) for every match of `pattern` in `pages`. There must be at least one."""
    matches = [(page, match) for page in pages for match in re.findall(pattern, read_text(page), re.MULTILINE)]
    assert matches
    return matches


def normalize_title(title):
    return title.replace(" ", "").lower()


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for _, title in find_matches(r"^#+ (.+)", [page])}


def iter_links(pages):
    """Yield (page, target file, anchor) for every relative link in `pages`."""
    for page, (path, anchor) in find_matches(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", pages):
        yield page, (page.parent / path).resolve() if path else page, anchor


def test_relative_links_resolve():
    assert not [
        (page.name, file.name, anchor)
        for page, file, anchor in iter_links(ALL_PAGES)
        if not file.exists() or (anchor and anchor not in get_anchors(file))
    ]


def test_every_page_and_image_is_linked():
    assert {path for path in (ROOT / "docs").rglob("*") if path.is_file()} <= {
        file for _, file, _ in iter_links(MANUAL_PAGES)
    }


def test_referenced_templates_exist():
    assert {name for _, name in find_matches(TEMPLATE_NAME_PATTERN, ALL_PAGES)} <= TEMPLATES.keys()


def test_manual_references_every_template():
    assert {name for _, name in find_matches(TEMPLATE_NAME_PATTERN, MANUAL_PAGES)} == TEMPLATES.keys()


@pytest.mark.parametrize("guide", sorted((ROOT / "docs" / "guides").glob("*.md")), ids=lambda path: path.stem)
def test_bold_node_titles_in_a_guide_exist_in_its_templates(guide):
    text = read_text(guide)
    nodes = [
        node
        for name in re.findall(TEMPLATE_NAME_PATTERN, text)
        for node in json.loads(read_text(TEMPLATES[name]))["nodes"]
    ]
    titles = {normalize_title(node.get("title", node["type"].removeprefix("Easel_"))) for node in nodes}
    assert {normalize_title(title) for title in re.findall(r"\*\*(.+?)\*\*", text)} <= titles | {"run"}


def test_referenced_source_files_exist():
    packages = {path.name for path in ROOT.iterdir() if any(path.glob("*.py"))}
    paths = {
        path
        for _, path in find_matches(r"`(\w+/[\w/]*(?:\.py|\.json)?)`", MANUAL_PAGES)
        if path.split("/")[0] in packages
    }
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_referenced_make_targets_exist():
    targets = {target for _, target in find_matches(r"^([a-z-]+):", [ROOT / "Makefile"])}
    assert {target for _, target in find_matches(r"(?:`|^    )make ([a-z-]+)", MANUAL_PAGES)} <= targets


def test_referenced_benchmark_sections_exist():
    scripts = [ROOT / "benchmarks" / name for name in ("bench.py", "evaluate.py")]
    identifiers = {word for _, word in find_matches(r"\w+", scripts)}
    headings = " ".join(title for _, title in find_matches(r"^#+ .*: (.+)", [ROOT / "docs" / "measurements.md"]))
    assert set(re.findall(r"`(\w+)`", headings)) <= identifiers
