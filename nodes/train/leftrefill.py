"""Nodes that train LeftRefill's tokens."""

from pathlib import Path

import folder_paths
from comfy_api.latest import io

from ...imaging.photometric.references import MAX_REFERENCES
from ...training.dataset_index import hash_directory_metadata
from ...training.fingerprint import get_runs_directory
from ...training.leftrefill.adapters import ADAPTERS
from ...training.leftrefill.run import RefillTrainingConfig, train_refill
from ...training.leftrefill.tasks import TASK_DESCRIPTIONS, SceneDataset
from ...training.plot import plot_losses_to_tensor
from ..progress import show_progress
from ..schema import (
    OpenCVNode,
    ScenesSocket,
    build_checkpoint_inputs,
    build_fixed_seed_input,
    build_int_input,
    build_panel_size_input,
    build_schema,
    group_inputs,
)
from .datasets import build_directory_input, list_top_level_directories, resolve_input_directory
from .save_tracker import SaveTracker

SAVE_TRACKER = SaveTracker()


class LoadScenes(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Train/Load Scenes",
            "Chooses a folder with one sub-folder for each scene, and what to learn from it.",
            inputs=[
                build_directory_input(list_top_level_directories()),  # deeper ones would list every scene
                io.Combo.Input(
                    "task",
                    list(TASK_DESCRIPTIONS),
                    tooltip="`fill`: complete one picture from the others. `left to right`: make the last picture, "
                    "by name, from those before it. `novel views`: turn an object; needs cameras.csv.",
                ),
                build_int_input(
                    "views",
                    1,
                    1,
                    MAX_REFERENCES,
                    "How many pictures a new one is made from: at most, or for `left to right` exactly.",
                ),
                build_panel_size_input("The side that the model likes. The authors use 256 for novel views."),
            ],
            outputs=[ScenesSocket.Output(display_name="scenes")],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str, **_: object) -> str:
        return hash_directory_metadata(resolve_input_directory(folder, list_top_level_directories()))

    @classmethod
    def execute(cls, folder: str, task: str, views: int, panel_size: int) -> io.NodeOutput:
        return io.NodeOutput(
            SceneDataset(resolve_input_directory(folder, list_top_level_directories()), task, views, panel_size)
        )


class TrainLeftRefill(OpenCVNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Train/Train LeftRefill",
            "Trains tokens and saves them in models/embeddings. Queued again, a stopped run goes on.",
            inputs=[
                *build_checkpoint_inputs("SD1.5, SD2 or SDXL, best an inpainting one. It is not changed."),
                ScenesSocket.Input("scenes", tooltip="From Load Scenes."),
                io.String.Input("name", default="leftrefill", tooltip="Of the saved files. A number is added to it."),
                io.String.Input(
                    "description", default="", tooltip="A sentence for the tokens to start from. Empty suits the task."
                ),
                io.Combo.Input(
                    "train",
                    list(ADAPTERS),
                    tooltip="Novel views need a LoRA or the U-Net. Either is saved in models/loras.",
                ),
                build_int_input("steps", RefillTrainingConfig.steps, 1, 1_000_000, "Updates of the weights."),
                build_int_input("batch", RefillTrainingConfig.batch, 1, 4096, "Scenes a step. Costs time, not memory."),
                io.Float.Input(
                    "learning_rate",
                    default=RefillTrainingConfig.learning_rate,
                    min=1e-7,
                    max=1.0,
                    step=1e-6,
                    tooltip="AdamW's peak.",
                ),
                build_fixed_seed_input("Chooses the first weights, the scenes' order and the masks."),
            ],
            outputs=[io.Image.Output(display_name="loss"), io.String.Output(display_name="report")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: object) -> int:
        return SAVE_TRACKER.compute_fingerprint(name)

    @classmethod
    @show_progress
    @group_inputs
    def execute(cls, name: str, config: RefillTrainingConfig) -> io.NodeOutput:
        result = train_refill(config, get_runs_directory())
        paths = result.save_files(
            name,
            *(Path(folder_paths.get_folder_paths(directory_name)[0]) for directory_name in ("embeddings", "loras")),
        )
        return io.NodeOutput(
            plot_losses_to_tensor(result.losses), f"{result.report}\n{SAVE_TRACKER.record_save(name, paths)}"
        )
