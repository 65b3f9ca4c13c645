"""`make demo`: run one fill without a model and one with a model on a real server, and save before/after sheets."""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from .images import draw_contact_sheet, load_stereo_motorcycle, open_image, to_pil_image
from .miniature.examples import make_held_out_cases
from .options import (
    EMBEDDINGS_CACHE_DIRECTORY,
    add_model_options,
    get_specified_options,
    make_optional,
    parse_existing_file,
)
from .server import ROOT, Graph, GraphError, Server, run_server
from .workflows import find_node_id, load_graph, set_inputs, use_miniature

SHEET_HEIGHT = 500  # the height of the sample images
NO_MODEL_NOTICE = "Aligned Fill's result, with no model."
SAMPLE_NOTICE = (
    "Filled with the reference's own pixels by Aligned Fill, with no model. "
    "A real photo pair: Middlebury 2014 (Scharstein et al.). The cup was pasted in, to be removed."
)
MINIATURE_NOTICE = "Painted by Easel's miniature test model, which knows only toy scenes. Not Stable Diffusion."


class FillInputs(NamedTuple):
    target: Path
    mask: Path | None  # None: the target's transparent pixels are the mask
    reference: Path


SAMPLE_INPUTS = FillInputs(ROOT / "samples" / "easel-obstructed.png", None, ROOT / "samples" / "easel-reference.jpg")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make demo", description=__doc__)
    add_model_options(parser)
    for name in ("target", "mask", "reference"):
        parser.add_argument(f"--{name}", type=make_optional(parse_existing_file))
    parser.add_argument("--output", type=Path, default=ROOT / "output")
    arguments = parser.parse_args()
    if (arguments.target or arguments.mask or arguments.reference) and not (arguments.target and arguments.reference):
        parser.error("give both TARGET and REFERENCE, and MASK unless the hole is transparent in TARGET")
    return arguments


def write_model_sample(for_miniature: bool, directory: Path) -> FillInputs:
    case = make_held_out_cases(1)
    images = (case.target, case.mask, case.reference) if for_miniature else load_stereo_motorcycle()
    files = [directory / f"{name}.png" for name in FillInputs._fields]
    for file, pixels in zip(files, images, strict=True):
        to_pil_image(pixels[0]).save(file)
    return FillInputs(*files)


def load_fill_graph(server: Server, workflow: str, fill_inputs: FillInputs, mask_consumer_title: str) -> Graph:
    """Load `workflow` with `fill_inputs`. A mask file is linked to the node titled `mask_consumer_title`."""
    graph = load_graph(server, workflow, enable_bypassed=True)
    set_inputs(graph, "Target", image=server.upload(fill_inputs.target))
    set_inputs(graph, "Reference", image=server.upload(fill_inputs.reference))
    if fill_inputs.mask:
        inputs = {"image": server.upload(fill_inputs.mask), "channel": "red"}
        graph["mask"] = {"class_type": "LoadImageMask", "inputs": inputs, "_meta": {"title": "Mask"}}
        set_inputs(graph, mask_consumer_title, mask=[find_node_id(graph, "Mask"), 0])
    return graph


def build_leftrefill_graph(server: Server, fill_inputs: FillInputs, arguments: argparse.Namespace) -> Graph:
    graph = load_fill_graph(server, "method-leftrefill", fill_inputs, "Easel_StitchCanvas")
    if arguments.checkpoint:
        set_inputs(graph, "CheckpointLoaderSimple", ckpt_name=server.add_model("checkpoints", arguments.checkpoint))
    else:
        use_miniature(server, graph)
    if isinstance(arguments.tokens, Path):
        arguments.tokens = server.add_model("embeddings", arguments.tokens)
    set_inputs(graph, "Easel_LeftRefillPrompt", **get_specified_options(arguments, "tokens", "text"))
    set_inputs(graph, "Easel_StitchCanvas", **get_specified_options(arguments, "panel_size"))
    set_inputs(graph, "Easel_LeftRefillSampler", **get_specified_options(arguments, "steps", "cfg", "scheduler"))
    return graph


def draw_masked_target(fill_inputs: FillInputs) -> Image.Image:
    target = open_image(fill_inputs.target).convert("RGBA")
    mask = (
        open_image(fill_inputs.mask).convert("RGB").getchannel("R")
        if fill_inputs.mask
        else ImageOps.invert(target.getchannel("A"))
    )
    target.paste("gray", mask=mask.resize(target.size).point(lambda level: 255 * (level > 0)))
    return target


def run_and_save_sheet(server: Server, graph: Graph, fill_inputs: FillInputs, notice: str, sheet_path: Path) -> None:
    """Run `graph`, and write a contact sheet to `sheet_path` with the full-size result next to it."""
    try:
        (output_path,) = server.run(graph)
    except GraphError as error:
        raise SystemExit(str(error)) from error
    for report in server.get_last_reports():
        print(report)
    columns = {
        "Before": [open_image(fill_inputs.target) if fill_inputs == SAMPLE_INPUTS else draw_masked_target(fill_inputs)],
        "Reference": [open_image(fill_inputs.reference)],
        "After": [open_image(output_path)],
    }
    sheet_path.parent.mkdir(parents=True, exist_ok=True)
    draw_contact_sheet(columns, SHEET_HEIGHT, notice).save(sheet_path)
    (result_path := sheet_path.with_stem(f"{sheet_path.stem}-result")).write_bytes(output_path.read_bytes())
    print(f"{notice}\nWrote {sheet_path} and the full-size {result_path.name} beside it.", flush=True)


def main() -> None:
    arguments = parse_arguments()
    user_inputs = FillInputs(arguments.target, arguments.mask, arguments.reference) if arguments.target else None
    print("Starting ComfyUI...", flush=True)
    with tempfile.TemporaryDirectory() as directory, run_server(Path(directory), EMBEDDINGS_CACHE_DIRECTORY) as server:
        fill_inputs, notice = (user_inputs, NO_MODEL_NOTICE) if user_inputs else (SAMPLE_INPUTS, SAMPLE_NOTICE)
        graph = load_fill_graph(server, "1-remove-from-photo", fill_inputs, "Easel_AlignedFill")
        run_and_save_sheet(server, graph, fill_inputs, notice, arguments.output / "demo.png")

        print(f"Now LeftRefill, on {arguments.checkpoint or 'the miniature (pass CHECKPOINT= for a real model)'}...")
        fill_inputs = user_inputs or write_model_sample(not arguments.checkpoint, server.base_directory)
        notice = f"Painted by {arguments.checkpoint.name}." if arguments.checkpoint else MINIATURE_NOTICE
        run_and_save_sheet(
            server,
            build_leftrefill_graph(server, fill_inputs, arguments),
            fill_inputs,
            notice,
            arguments.output / "demo-model.png",
        )


if __name__ == "__main__":
    main()
