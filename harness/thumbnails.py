"""Render each template's thumbnail from a run of that template: `python -m easel.harness.thumbnails [NAME...]`."""

import sys
import tempfile
from pathlib import Path

import torch
from comfy_api.latest import InputImpl
from PIL import Image, ImageDraw, ImageFont, ImageOps

from .images import open_image, to_pil_image
from .miniature_graphs import build_miniature_graph
from .server import Graph, Server, run_server
from .workflow_overrides import add_test_files
from .workflows import (
    LOADER_OUTPUT_OFFSETS,
    QWEN21_COUNTERPARTS,
    TEMPLATE_NAMES,
    WORKFLOWS_DIRECTORY,
    find_node_id,
    load_graph,
    set_inputs,
)

THUMBNAIL_SIDE_LENGTH, LABEL_HEIGHT, MAX_INSET_SIZE = 480, 72, (200, 125)
NO_MODEL_LABEL = "This template's result,\nwith no model"
MINIATURE_LABEL = "Made by Easel's miniature test model,\nwhich knows only toy scenes"
SIMULATED_EDITOR_LABEL = "This template's result, with a simulated\neditor in place of the model"


def load_preview_image(file: Path, whiteness: float = 0.5) -> Image.Image:
    """Return a video's first frame, or an image whose transparent pixels are blended with white by `whiteness`."""
    if file.suffix == ".mp4":
        frames: torch.Tensor = InputImpl.VideoFromFile(str(file)).get_components().images
        return to_pil_image(frames[0])
    image = open_image(file).convert("RGBA")
    rgb = image.convert("RGB")
    return Image.composite(rgb, Image.blend(rgb, Image.new("RGB", rgb.size, "white"), whiteness), image.split()[3])


def load_input_previews(server: Server, graph: Graph) -> list[Image.Image]:
    """Return `graph`'s input images. Masked pixels are half white, and a cutout's background is white."""
    files = {
        node["_meta"]["title"]: node["inputs"].get("image") or node["inputs"]["file"]
        for node in graph.values()
        if node["class_type"].startswith(("LoadImage", "LoadVideo"))
    }
    return [
        load_preview_image(server.base_directory / "input" / file, 1 if title == "Subject" else 0.5)
        for title, file in files.items()
    ]


def draw_card(image: Image.Image, label: str, inset: Image.Image | None = None) -> Image.Image:
    card, image_area = (
        Image.new("RGB", (THUMBNAIL_SIDE_LENGTH, THUMBNAIL_SIDE_LENGTH), "#202020"),
        (THUMBNAIL_SIDE_LENGTH, THUMBNAIL_SIDE_LENGTH - LABEL_HEIGHT),
    )
    is_wide = image.width > 1.55 * image.height
    card.paste(
        ImageOps.pad(image, image_area, color="#202020", centering=(0.5, 1))
        if is_wide
        else ImageOps.fit(image, image_area)
    )
    draw, font = ImageDraw.Draw(card), ImageFont.load_default(22)
    if inset:
        framed = ImageOps.expand(ImageOps.contain(inset, MAX_INSET_SIZE), 2, "white")
        card.paste(framed, (14, 14))
        draw.text((22 + framed.width, 14), "Before", "white", font, stroke_width=2, stroke_fill="black")
    draw.text(
        (THUMBNAIL_SIDE_LENGTH / 2, THUMBNAIL_SIDE_LENGTH - LABEL_HEIGHT / 2 - 3),
        label,
        "white",
        font,
        "mm",
        align="center",
    )
    return card


def insert_simulated_editor(graph: Graph) -> Graph:
    """Replace VAE Decode in `graph` with a simulated editor, whose input is the image linked to VAE Encode."""
    inputs = {"image": graph[find_node_id(graph, "VAEEncode")]["inputs"]["pixels"]}
    if graph[inputs["image"][0]]["class_type"] == "Easel_PlaceOnPhoto":
        inputs["staging"] = [inputs["image"][0], 2]
    graph[find_node_id(graph, "VAEDecode")].update(class_type="EaselTest_SimulatedEditor", inputs=inputs)
    return graph


def render_thumbnail(server: Server, name: str) -> Image.Image:
    """Run the template `name`. One on Qwen Image 2.1 is shown by its counterpart, for which a trained model exists."""
    name = QWEN21_COUNTERPARTS.get(name, name)
    graph, label = load_graph(server, name), NO_MODEL_LABEL
    if ("qwen" in name or "klein" in name) and "fill" not in name:
        graph, label = insert_simulated_editor(graph), SIMULATED_EDITOR_LABEL
        set_inputs(graph, "SaveImage", filename_prefix=name)  # otherwise Klein's run is a cache hit and saves nothing
    elif any(node["class_type"] in LOADER_OUTPUT_OFFSETS for node in graph.values()):
        graph, label = build_miniature_graph(server, name), MINIATURE_LABEL
    results = [
        load_preview_image(file) for file in server.run(graph) if file.suffix != ".webp" and "shadow" not in file.name
    ]
    if len(results) > 1:
        image = Image.new("RGB", (2 * THUMBNAIL_SIDE_LENGTH, 2 * THUMBNAIL_SIDE_LENGTH))
        for index, result in enumerate(results[:: max(len(results) // 4, 1)][:4]):
            image.paste(
                result.resize((THUMBNAIL_SIDE_LENGTH, THUMBNAIL_SIDE_LENGTH)),
                (THUMBNAIL_SIDE_LENGTH * (index % 2), THUMBNAIL_SIDE_LENGTH * (index // 2)),
            )
        return draw_card(image, label)
    return draw_card(results[0], label, None if "train" in name else load_input_previews(server, graph)[0])


def write_thumbnails(server: Server, names: list[str]) -> None:
    for name in names:
        render_thumbnail(server, name).save(WORKFLOWS_DIRECTORY / f"{name}.jpg", quality=85)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, run_server(Path(directory)) as test_server:
        add_test_files(test_server)
        write_thumbnails(test_server, sys.argv[1:] or TEMPLATE_NAMES)
