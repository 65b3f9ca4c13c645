"""`make verify`: the quality and speed of `fast`, on your own checkpoint and images."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import comfy.sd
import torch

from ..harness.calls import Checkpoint
from ..harness.checkpoints import get_embeddings_directory, load_miniature, use_temporary_embeddings_directory
from ..harness.images import load_stereo_motorcycle
from ..harness.miniature.examples import make_held_out_cases
from ..harness.options import EMBEDDINGS_CACHE_DIRECTORY, add_model_options, get_specified_options, make_optional
from ..harness.reporting import print_environment, print_table
from ..harness.scene_files import SCENE_LAYOUT_HELP, SceneImages, read_scenes
from ..harness.speed_modes import compare_speed_modes
from ..nodes.fill.prompt import AUTHORS_TOKENS
from .paper_metrics import PaperMetrics


def load_sample_scenes(for_real_model: bool) -> list[SceneImages]:
    cases = make_held_out_cases(4)
    batches = load_stereo_motorcycle() if for_real_model else (cases.target, cases.mask, cases.reference)
    return [(target[None], mask[None], [reference[None]]) for target, mask, reference in zip(*batches, strict=True)]


def load_checkpoint(arguments: argparse.Namespace) -> Checkpoint:
    if arguments.checkpoint:
        model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(str(arguments.checkpoint))
        checkpoint = Checkpoint(model, clip, vae, AUTHORS_TOKENS)
        if clip is None or vae is None:
            raise ValueError(
                f"CHECKPOINT={arguments.checkpoint} lacks a text encoder or a VAE. Use an all-in-one checkpoint."
            )
    else:
        checkpoint = load_miniature()
    if isinstance(arguments.tokens, Path):
        arguments.tokens = Path(shutil.copy(arguments.tokens, get_embeddings_directory())).name
    return replace(checkpoint, **get_specified_options(arguments, "tokens", "text", "panel_size"))


def verify_checkpoint(arguments: argparse.Namespace) -> None:
    scenes = read_scenes(arguments.pictures) if arguments.pictures else load_sample_scenes(bool(arguments.checkpoint))
    try:
        metrics = PaperMetrics(arguments.lpips or "alex")
    except OSError as error:
        raise ValueError(
            f"LPIPS={arguments.lpips or 'alex'}: the download failed ({error}). Go online, or try LPIPS=vgg."
        ) from error
    checkpoint, cases = load_checkpoint(arguments), []
    for target, mask, (reference, *extra_references) in scenes:
        reference_inputs = {f"reference_{number}": image for number, image in enumerate(extra_references, 2)}
        job = checkpoint.build_fill_job(target, mask, reference, **reference_inputs)
        cases.append((job, target, torch.nn.functional.interpolate(mask[None], target.shape[1:3])[0]))
    print_environment()
    title = f"{arguments.checkpoint or 'The miniature (pass CHECKPOINT= for a real model)'}, {len(cases)} scene(s)"
    print_table(
        title,
        compare_speed_modes(
            cases, arguments.steps or 50, metrics, **get_specified_options(arguments, "cfg", "scheduler")
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser("make verify", description=__doc__)
    add_model_options(parser)
    parser.add_argument("--pictures", type=make_optional(lambda text: Path(text).expanduser()), help=SCENE_LAYOUT_HELP)
    parser.add_argument("--lpips", choices=("", "alex", "vgg"), default="")
    arguments = parser.parse_args()
    with use_temporary_embeddings_directory(EMBEDDINGS_CACHE_DIRECTORY), torch.inference_mode():
        try:
            verify_checkpoint(arguments)
        except (ValueError, OSError) as error:
            raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
