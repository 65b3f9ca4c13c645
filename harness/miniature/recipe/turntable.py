"""Stage 6: fine-tune the trained miniature for novel views with the Train LeftRefill node."""

import shutil
from pathlib import Path

from ...checkpoints import load_miniature, use_temporary_embeddings_directory
from ...token_training import TURNTABLE_LORA, redirect_comfyui_directories, train_tokens, write_turntables
from ..turntables import TURNTABLE_PANEL_SIZE

DATASET_SETTINGS = {"task": "novel views", "views": 3, "panel_size": TURNTABLE_PANEL_SIZE}
TRAINING_SETTINGS = {"train": "tokens and U-Net", "steps": 3000, "batch": 6, "learning_rate": 1e-3}


def train_turntable(base_directory: Path) -> None:
    if not (base_directory / "input" / "toys").exists():
        write_turntables(base_directory / "input" / "draft", 2000).rename(base_directory / "input" / "toys")
    with use_temporary_embeddings_directory() as embeddings_directory, redirect_comfyui_directories(base_directory):
        name = train_tokens(load_miniature(), "toys", DATASET_SETTINGS, **TRAINING_SETTINGS, name="turntable").tokens
        shutil.copy(embeddings_directory / name, TURNTABLE_LORA.with_name("miniature-turntable.safetensors"))
    shutil.move(base_directory / "loras" / name, TURNTABLE_LORA)
