"""Datasets of the miniature's scenes, and LeftRefill training on them through the nodes."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
import nodes as stock
import torch
from safetensors.torch import load_file

from ..nodes.train.leftrefill import LoadScenes, TrainLeftRefill
from ..nodes.views import NovelViews
from ..samplers.leftrefill.poses import Pose, format_poses
from .calls import Checkpoint, call_node, run_fill
from .checkpoints import get_embeddings_directory
from .images import to_pil_image
from .metrics import compute_masked_psnr
from .miniature.loading import WEIGHTS_DIRECTORY
from .miniature.scenes import FIRST_HELD_OUT_SEED
from .miniature.turntables import TURNTABLE_PANEL_SIZE, render_cutout_pair, render_turntable_views
from .server import build_subprocess_environment

TURNTABLE_LORA = WEIGHTS_DIRECTORY / "turntable-lora.safetensors"


def write_turntables(directory: Path, scene_count: int, view_count: int = 8) -> Path:
    for seed in range(scene_count):
        _, poses, images = render_turntable_views(seed, view_count)
        (scene_directory := directory / f"toy{seed:05}").mkdir(parents=True)
        for index, image in enumerate(images):
            to_pil_image(image).save(scene_directory / f"{index}.png")
        lines = [f"{index}.png, {format_poses([pose])}\n" for index, pose in enumerate(poses)]
        (scene_directory / "cameras.csv").write_text("".join(lines))
    return directory


def write_cutout_pairs(directory: Path, scene_count: int) -> Path:
    for seed in range(scene_count):
        (scene_directory := directory / f"pair{seed:05}").mkdir(parents=True)
        for name, image in zip(("1-scene", "2-cut-out"), render_cutout_pair(seed), strict=True):
            to_pil_image(image).save(scene_directory / f"{name}.png")
    return directory


@contextmanager
def redirect_comfyui_directories(base_directory: Path) -> Iterator[None]:
    """Redirect ComfyUI's input, output and LoRA directories to `base_directory` within this context."""
    original = folder_paths.input_directory, folder_paths.output_directory, folder_paths.folder_names_and_paths["loras"]
    folder_paths.input_directory, folder_paths.output_directory = (
        str(base_directory / "input"),
        str(base_directory / "output"),
    )
    folder_paths.folder_names_and_paths["loras"] = [str(base_directory / "loras")], original[2][1]
    try:
        yield
    finally:
        folder_paths.input_directory, folder_paths.output_directory, folder_paths.folder_names_and_paths["loras"] = (
            original
        )


def train_tokens(
    checkpoint: Checkpoint, dataset_name: str, dataset_settings: dict[str, Any], **settings: Any
) -> Checkpoint:
    """Run Train LeftRefill, and return `checkpoint` with the new tokens and with the new LoRA, if any, applied.

    `dataset_name` is a directory in ComfyUI's input directory, and `dataset_settings` are widgets of Load Scenes.
    """
    dataset = call_node(LoadScenes, folder=dataset_name, **{"panel_size": checkpoint.panel_size, **dataset_settings})
    existing_files = set(get_embeddings_directory().iterdir())
    call_node(
        TrainLeftRefill, model=checkpoint.model, clip=checkpoint.clip, vae=checkpoint.vae, scenes=dataset, **settings
    )
    (token_file,) = set(get_embeddings_directory().iterdir()) - existing_files
    model = checkpoint.model
    if folder_paths.get_full_path("loras", token_file.name):
        model = call_node(stock.LoraLoaderModelOnly, model=model, lora_name=token_file.name)
    return Checkpoint(model, checkpoint.clip, checkpoint.vae, token_file.name, panel_size=dataset.panel_size)


def generate_novel_views(
    checkpoint: Checkpoint,
    references: torch.Tensor,
    reference_poses: Sequence[Pose],
    poses: Sequence[Pose],
    **settings: Any,
) -> torch.Tensor:
    inputs = {"model": checkpoint.model, "clip": checkpoint.clip, "vae": checkpoint.vae, "tokens": checkpoint.tokens}
    pose_inputs = {"reference_poses": format_poses(reference_poses), "poses": format_poses(poses)}
    views: torch.Tensor = call_node(NovelViews, reference=references, **inputs, **pose_inputs, **settings)
    return views


def compute_cutout_psnr(
    checkpoint: Checkpoint, scene_count: int, shift: int = 0, **sampler_settings: Any
) -> torch.Tensor:
    """Return the PSNR in dB of held-out cutouts generated from their scenes. A nonzero `shift` mismatches the pairs."""
    scenes, ground_truths = torch.stack(
        [render_cutout_pair(FIRST_HELD_OUT_SEED + index) for index in range(scene_count)]
    ).unbind(1)
    full_mask = torch.ones(ground_truths.shape[:-1])
    job = checkpoint.build_fill_job_per_target(torch.full_like(ground_truths, 0.5), full_mask, scenes.roll(shift, 0))
    return compute_masked_psnr(run_fill(job, **sampler_settings), ground_truths, full_mask)


def build_training_command(
    dataset_directory: Path, output_directory: Path, *options: str, process_count: int = 1
) -> dict[str, Any]:
    """Return `subprocess` keyword arguments that run train.py's command on the miniature."""
    torchrun_arguments = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={process_count}",
    ]
    module_arguments = [
        "-m",
        "easel.harness.train_miniature",
        "miniature",
        str(dataset_directory),
        str(output_directory),
        *options,
    ]
    return {
        "args": [sys.executable, *(torchrun_arguments if process_count > 1 else []), *module_arguments],
        "cwd": dataset_directory,
        "env": build_subprocess_environment(),
    }


def load_turntable_checkpoint(miniature: Checkpoint) -> Checkpoint:
    """Return `miniature` with the novel-view tokens and LoRA from the recipe's turntable stage."""
    model, _ = comfy.sd.load_lora_for_models(miniature.model, None, load_file(TURNTABLE_LORA), 1, 0)
    return Checkpoint(
        model, miniature.clip, miniature.vae, "miniature-turntable.safetensors", panel_size=TURNTABLE_PANEL_SIZE
    )
