"""Nodes that build an image dataset for training."""

from pathlib import Path

import folder_paths
from comfy_api.latest import io
from torch import Tensor

from ...training.dataset_index import hash_directory_metadata
from ...training.images import collect_image_dataset, read_image_dataset
from ..progress import show_progress
from ..schema import PicturesSocket, build_fraction_input, build_schema


def list_top_level_directories() -> list[str]:
    return sorted(path.name for path in Path(folder_paths.get_input_directory()).glob("*") if path.is_dir())


def list_all_directories() -> list[str]:
    """List the input subdirectories, including the top-level symlinks that ComfyUI's list omits."""
    return sorted({*list_top_level_directories(), *folder_paths.get_input_subfolders()})


def build_directory_input(choices: list[str]) -> io.Input:
    return io.Combo.Input("folder", choices, tooltip="A folder within ComfyUI's input folder.")


def resolve_input_directory(name: str, choices: list[str]) -> Path:
    if name not in choices:
        raise ValueError(f"There is no folder `{name}` in ComfyUI's input directory. Copy it there and press R.")
    return Path(folder_paths.get_input_directory()) / name


class LoadPictureFolder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Train/Load Picture Folder",
            "Lists a folder of training pictures, with captions and masks from the files beside them.",
            inputs=[build_directory_input(list_all_directories())],
            outputs=[PicturesSocket.Output(display_name="pictures")],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str) -> str:
        return hash_directory_metadata(resolve_input_directory(folder, list_all_directories()))

    @classmethod
    @show_progress
    def execute(cls, folder: str) -> io.NodeOutput:
        return io.NodeOutput(read_image_dataset(resolve_input_directory(folder, list_all_directories())))


class CollectPictures(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Train/Collect Pictures",
            "Gathers training pictures from your own loading, captioning and segmenting nodes.",
            inputs=[
                io.Image.Input("image", tooltip="A batch or a list, of any sizes."),
                io.Mask.Input("subject_mask", tooltip="1 on each picture's subject."),
                io.String.Input("caption", default="", multiline=True, tooltip="One for each picture, or one for all."),
                io.String.Input("tag", default="", tooltip="What each mask shows. Backgrounds are dropped."),
                build_fraction_input("confidence", 1.0, "The segmenter's."),
            ],
            outputs=[PicturesSocket.Output(display_name="pictures")],
            is_input_list=True,
        )

    @classmethod
    @show_progress
    def execute(
        cls,
        image: list[Tensor],
        subject_mask: list[Tensor],
        caption: list[str],
        tag: list[str],
        confidence: list[float],
    ) -> io.NodeOutput:
        return io.NodeOutput(collect_image_dataset(image, subject_mask, caption, tag, confidence))
