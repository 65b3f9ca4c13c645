"""Time and memory of token training from the command line."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from ..harness.random_models import get_full_size_sd2_file
from ..harness.reporting import TableRow
from ..harness.server import ROOT, build_subprocess_environment
from ..harness.token_training import build_training_command, write_turntables
from ..nodes.samples import SAMPLES_DIRECTORY


def measure_subprocess(**command: Any) -> tuple[float, float]:
    """Return the seconds and the peak resident set size in GB of `Popen(**command)`."""
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(**command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command["args"])
    return time.perf_counter() - start_time, peak_bytes / 1e9


def benchmark_training_step() -> Iterator[TableRow]:
    """Time train.py on full-size random SD2 at batch size 1. A step's time is that of two steps minus that of one."""
    turntable_options = [SAMPLES_DIRECTORY / "easel-turntables", "--task=novel views", "--panel-size=256"]
    cases: dict[str, list[Any]] = {
        "Tokens, a fill at 512 px": [SAMPLES_DIRECTORY / "easel-scenes"],
        "LoRA, four novel views at 256 px": [*turntable_options, "--views=4", "--train=tokens and LoRA"],
    }
    for name, options in cases.items():
        with tempfile.TemporaryDirectory() as output_directory:
            command = [
                sys.executable,
                ROOT / "train.py",
                get_full_size_sd2_file(),
                *options,
                output_directory,
                "--batch=1",
            ]
            (one_step_seconds, _), (two_step_seconds, peak_gigabytes) = (
                measure_subprocess(args=[*command, f"--steps={steps}"], env=build_subprocess_environment())
                for steps in (1, 2)
            )
        yield {
            "Training": name,
            "One step, with loading, s": f"{one_step_seconds:.0f}",
            "A further step, s": f"{two_step_seconds - one_step_seconds:.0f}",
            "Peak GB": f"{peak_gigabytes:.1f}",
        }


def benchmark_dataset_scaling() -> Iterator[TableRow]:
    """Time command-line training on the miniature: validation of every image, then 30 steps at batch size 8."""
    for scene_count in (100, 1000):
        with tempfile.TemporaryDirectory() as base_directory:
            dataset_directory = write_turntables(Path(base_directory) / "toys", scene_count)
            options = "--task=novel views", "--train=tokens and LoRA", "--panel-size=64", "--steps=30", "--batch=8"
            seconds, peak_gigabytes = measure_subprocess(
                **build_training_command(dataset_directory, Path(base_directory) / "output", *options)
            )
        yield {"Scenes": scene_count, "Seconds": f"{seconds:.0f}", "Peak MB": f"{1000 * peak_gigabytes:.0f}"}
