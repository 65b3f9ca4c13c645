"""Train LeftRefill from the command line, in one process or in several under torchrun."""

import argparse
import dataclasses
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import comfy.sd
import comfy.utils
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import distributed
from tqdm import tqdm

from ..fingerprint import RUNS_DIRECTORY_NAME
from ..loop import UNSAVED_CHECKPOINTS, get_rank
from .adapters import ADAPTERS
from .run import RefillTrainingConfig, RefillTrainingResult, train_refill
from .tasks import FILL, TASK_DESCRIPTIONS, SceneDataset

OPTION_FIELDS = [
    field for field in dataclasses.fields(RefillTrainingConfig) if field.default is not dataclasses.MISSING
]
RETRY_INTERVAL_SECONDS = 30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="an SD1.5, SD2 or SDXL file")
    parser.add_argument("scenes", type=Path, help="a directory with one subdirectory per scene")
    parser.add_argument("output", type=Path, help=f"parent of embeddings, loras and {RUNS_DIRECTORY_NAME}")
    parser.add_argument("--name", default="leftrefill", help="stem of the saved files")
    parser.add_argument("--task", default=FILL, choices=TASK_DESCRIPTIONS, help="as in Load Scenes")
    parser.add_argument("--views", default=1, type=int, help="as in Load Scenes")
    parser.add_argument("--panel-size", default=512, type=int, help="as in Load Scenes")
    for field in OPTION_FIELDS:
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            default=field.default,
            type=type(field.default),
            choices=ADAPTERS if field.name == "train" else None,
            help="for each process" if field.name == "batch" else "as in Train LeftRefill",
        )
    return parser.parse_args()


def load_checkpoint(path: str) -> tuple[ModelPatcher, CLIP, VAE]:
    models = comfy.sd.load_checkpoint_guess_config(path)[:3]
    if None in models:
        raise ValueError(f"{path} lacks a text encoder or a VAE. Pass a complete checkpoint.")
    return models


def install_progress_bar() -> None:
    bar = tqdm()

    def update_bar(completed: int, total: int, *_: object, **__: object) -> None:
        if total != bar.total or completed < bar.n:
            bar.reset(total)
        bar.update(completed - bar.n)

    comfy.utils.set_progress_bar_global_hook(update_bar)


def save_with_retry(result: RefillTrainingResult, name: str, output_directory: Path) -> list[Path]:
    """Save `result`. If its checkpoint is not on disk either, exiting would lose the run, so retry until it saves."""
    while True:
        try:
            return result.save_files(name, output_directory / "embeddings", output_directory / "loras")
        except OSError as error:
            if not UNSAVED_CHECKPOINTS:
                raise
            print(
                f"The result cannot be saved ({error.__cause__}). Free some disk space. "
                f"Retrying in {RETRY_INTERVAL_SECONDS} seconds.",
                file=sys.stderr,
            )
            time.sleep(RETRY_INTERVAL_SECONDS)


def main(load_models: Callable[[str], tuple[ModelPatcher, CLIP, VAE]] = load_checkpoint) -> None:
    args = parse_arguments()
    logging.basicConfig(format="%(message)s", level=logging.INFO, force=True)
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group(None if distributed.is_nccl_available() else "gloo")  # Windows has no NCCL
    try:
        dataset = SceneDataset(args.scenes, args.task, args.views, args.panel_size)
        if get_rank() == 0:
            (args.output / RUNS_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
            print(f"{len(dataset.scenes)} scenes")
            install_progress_bar()
        model, clip, vae = load_models(str(args.checkpoint))
        settings = {field.name: getattr(args, field.name) for field in OPTION_FIELDS}
        config = RefillTrainingConfig(model, clip, vae, dataset, **settings)
        result = train_refill(config, args.output / RUNS_DIRECTORY_NAME)
        if get_rank() == 0:
            print(f"\n{result.report}\nSaved", *save_with_retry(result, args.name, args.output))
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    finally:
        if "WORLD_SIZE" in os.environ:
            distributed.destroy_process_group()
