"""Markdown output for benchmark results."""

import platform
from collections.abc import Iterable

import comfy.model_management
import comfy.utils
import comfyui_version
import torch

TableRow = dict[str, object]


def print_environment() -> None:
    device = comfy.model_management.get_torch_device()
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    versions = f"ComfyUI {comfyui_version.__version__}, torch {torch.__version__}"
    print(f"{versions}, {device_name}, {torch.get_num_threads()} threads")


def print_table(title: str | None, rows: Iterable[TableRow]) -> None:
    """Print `rows` as a Markdown table, flushing after each row because one can take minutes to compute."""
    comfy.utils.set_progress_bar_enabled(False)
    print(f"\n{title}\n", flush=True)
    for index, row in enumerate(rows):
        if index == 0:
            print("|", " | ".join(row), "|\n|" + "---|" * len(row))
        print("|", " | ".join(map(str, row.values())), "|", flush=True)
