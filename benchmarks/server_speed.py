"""Workflow latency, per-node overhead and memory on a ComfyUI server, and the pack's load time."""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import psutil
import torch
from comfy_api.latest import InputImpl, Types
from PIL import Image

from ..embeddings.files import save_tokens
from ..harness.images import to_pil_image
from ..harness.miniature_graphs import pack_mask_as_alpha
from ..harness.random_models import get_full_size_sd2_file
from ..harness.reporting import TableRow
from ..harness.server import ROOT, Graph, Server, build_subprocess_environment, run_server
from ..harness.timing import measure_task
from ..harness.workflow_overrides import add_test_files, load_reduced_graph
from ..harness.workflows import (
    NUMBERED_TEMPLATE_NAMES,
    QWEN21_COUNTERPARTS,
    TEMPLATE_NAMES,
    WORKFLOWS_DIRECTORY,
    find_node_id,
    is_runnable,
    load_graph,
    set_input_image,
    set_inputs,
    use_miniature,
)
from ..imaging.core.geometry import Size
from ..nodes.fill.inputs import EXTRA_REFERENCE_INPUTS
from ..nodes.samples import SAMPLES_DIRECTORY
from ..training.dataset_index import IMAGE_SUFFIXES
from ..training.fingerprint import RUNS_DIRECTORY_NAME
from .synthetic_inputs import build_enlarged_pair, generate_inputs

RUNNABLE_TEMPLATE_NAMES = [name for name in TEMPLATE_NAMES if is_runnable(name)]
# One template per everyday job, on models that every supported ComfyUI has.
MAIN_TEMPLATE_NAMES = [QWEN21_COUNTERPARTS.get(name, name) for name in NUMBERED_TEMPLATE_NAMES]
START_LABELS = "First, which compiles the pack and copies its samples", "Every later one"
# (input megapixels, the model's side length in pixels, video frame count)
INPUT_SCALES = {"Small": (0.06, 64, 2), "Usual": (2.4, 512, 4), "Ten times": (24, 512, 40)}
MAIN_TEMPLATE_SCALES = (0.3, 60), (24, 600), (100, 0)  # (input megapixels, video frame count)
HOLE_AND_REFERENCE_COUNTS = {"24 MP, 20 holes": (20, 1), "24 MP, 8 references": (1, 8)}
STEP_COUNT = 2
FULL_SIZE_WORKFLOWS = (
    "method-leftrefill",
    "method-ipm-scene-sd2",
    "method-freeinv",
    "method-ipm-1-train",
    "method-turntable-1-train",
    "method-turntable-2-turn",
)
FULL_SIZE_OVERRIDES: dict[str, dict[str, object]] = {
    "Easel_LeftRefillPrompt": {"tokens": "random.safetensors"},
    "Easel_Orbit": {"views": 2},
}


def measure_fill_latency(server: Server, size: Size) -> TableRow:
    image, mask, reference = build_enlarged_pair(size, Size(size.height // 8, size.width // 8))
    target = to_pil_image(image[0])
    target.putalpha(to_pil_image(1 - mask[0]))
    target.save(server.base_directory / "target.png", compress_level=1)
    to_pil_image(reference[0]).save(server.base_directory / "reference.jpg")
    graph, seeds = load_graph(server, "method-leftrefill"), itertools.count()
    use_miniature(server, graph)
    set_inputs(graph, "Target", image=server.upload(server.base_directory / "target.png"))
    set_inputs(graph, "Reference", image=server.upload(server.base_directory / "reference.jpg"))

    def time_run(speed: str = "exact") -> str:
        set_inputs(graph, "Easel_LeftRefillSampler", seed=next(seeds), speed=speed)
        start_time = time.perf_counter()
        server.run(graph)
        return f"{time.perf_counter() - start_time:.2f}"

    row: TableRow = {"Photo": size, "First run": time_run(), "New seed": time_run(), "New seed, fast": time_run("fast")}
    set_inputs(graph, "SaveImage", images=[find_node_id(graph, "Target"), 0])
    return row | {"Save Image alone": time_run()}


def benchmark_server_latency() -> Iterator[TableRow]:
    """Measure seconds from queueing to the saved file, with the miniature at 50 steps."""
    with tempfile.TemporaryDirectory() as directory, run_server(Path(directory)) as server:
        measure_fill_latency(server, Size(256, 384))  # warm-up, to exclude model loading
        yield from (measure_fill_latency(server, size) for size in (Size(500, 741), Size(4000, 6000)))


def benchmark_pack_loading() -> Iterator[TableRow]:
    """Time ComfyUI's loader on a fresh copy of the pack, in a new process that has loaded the stock nodes."""
    with tempfile.TemporaryDirectory() as base_directory:
        shutil.copytree(
            ROOT, Path(base_directory) / "pack", ignore=shutil.ignore_patterns(".*", "__pycache__", "output")
        )
        for label in START_LABELS:
            command = [sys.executable, "-P", "-m", f"{__package__}.load_timer", base_directory]
            seconds, cpu_seconds = subprocess.check_output(command, env=build_subprocess_environment()).split()[-2:]
            yield {"Start": label, "Seconds": f"{float(seconds):.2f}", "CPU seconds": f"{float(cpu_seconds):.2f}"}


@contextmanager
def start_profiled_server(
    megapixels: float, frame_count: int, template_names: Sequence[str] = TEMPLATE_NAMES
) -> Iterator[Server]:
    """Yield a server that logs node times, with the samples of `template_names` scaled to `megapixels`.

    Videos are looped to `frame_count` frames. The pack does not overwrite these files with its own samples.
    """
    workflow_text = "".join(
        (WORKFLOWS_DIRECTORY / f"{name}.json").read_text(encoding="utf-8") for name in template_names
    )
    with tempfile.TemporaryDirectory() as directory:
        base_directory = Path(directory)
        for path in shutil.copytree(SAMPLES_DIRECTORY, base_directory / "input").rglob("*"):
            if path.relative_to(base_directory).parts[1] not in workflow_text:
                continue
            if path.suffix in IMAGE_SUFFIXES:
                image = Image.open(path)
                scale = (megapixels * 1e6 / (image.width * image.height)) ** 0.5
                bands = [
                    band.resize([round(side_length * scale) for side_length in image.size]) for band in image.split()
                ]
                Image.merge(image.mode, bands).save(path, compress_level=1)
            elif path.suffix == ".mp4":
                frames = InputImpl.VideoFromFile(str(path)).get_components().images
                looped = frames[torch.arange(frame_count) % len(frames)]
                InputImpl.VideoFromComponents(Types.VideoComponents(looped, Fraction(8))).save_to(str(path))
        (base_directory / "custom_nodes").mkdir()
        (base_directory / "custom_nodes" / "comfyui-easel").symlink_to(ROOT)
        (base_directory / "custom_nodes" / "node_profiler.py").symlink_to(ROOT / "benchmarks" / "node_profiler.py")
        with run_server(base_directory) as server:
            add_test_files(server)
            yield server


def profile_graph(server: Server, graph: Graph) -> tuple[float, dict[str, float]]:
    """Return the seconds from queueing to the saved file, and each Easel node's seconds outside networks."""
    log, start_time = server.base_directory / "node-times.jsonl", time.perf_counter()
    log.write_text("")
    # Without this, training would resume from its last checkpoint.
    shutil.rmtree(server.base_directory / "output" / RUNS_DIRECTORY_NAME, ignore_errors=True)
    server.run(graph)
    seconds, times = time.perf_counter() - start_time, map(json.loads, log.read_text().splitlines())
    overhead_seconds = {
        graph[node_id]["class_type"]: total_seconds - network_seconds
        for node_id, total_seconds, network_seconds in times
    }
    return seconds, {
        class_type.removeprefix("Easel_"): overhead_seconds[class_type]
        for class_type in overhead_seconds
        if class_type.startswith("Easel_")
    }


def benchmark_workflows() -> Iterator[TableRow]:
    """Time each workflow, then each node's maximum outside networks, at 2 steps on the test models."""
    table: dict[str, dict[str, float]] = {f"`{name}`": {} for name in RUNNABLE_TEMPLATE_NAMES}
    for scale_name, (megapixels, side_length, frame_count) in INPUT_SCALES.items():
        with start_profiled_server(megapixels, frame_count) as server:
            # Warm-up, to exclude lazy imports.
            server.run(load_reduced_graph(server, "method-freeinv-paste-in", 128, 3))
            for name in RUNNABLE_TEMPLATE_NAMES:
                table[f"`{name}`"][scale_name], node_seconds = profile_graph(
                    server, load_reduced_graph(server, name, side_length, STEP_COUNT)
                )
                for node, seconds in node_seconds.items():
                    row = table.setdefault(node, {})
                    row[scale_name] = max(seconds, row.get(scale_name, 0))
    for name, row in table.items():
        yield {"Workflow or node": name, **{scale_name: f"{seconds:.2f}" for scale_name, seconds in row.items()}}


def build_stress_graph(server: Server, name: str, hole_count: int, reference_count: int) -> Graph:
    """Return the fill template `name` with synthetic 24 MP inputs, as in `photo_sweep`."""
    graph, inputs = load_reduced_graph(server, name, 128, STEP_COUNT), generate_inputs(24, hole_count, reference_count)
    set_input_image(server, graph, "Target", pack_mask_as_alpha(inputs.images[0], inputs.mask[0]))
    fill_inputs = next(node["inputs"] for node in graph.values() if "reference" in node["inputs"])
    del fill_inputs["cutout_mask"]
    for socket, image in zip(("reference", *EXTRA_REFERENCE_INPUTS), inputs.references, strict=False):
        graph[socket] = {"class_type": "LoadImage", "inputs": {}, "_meta": {"title": socket}}
        fill_inputs[socket] = [socket, 0]
        set_input_image(server, graph, socket, image)
    return graph


def measure_graph_costs(server: Server, graph: Graph) -> str:
    process = psutil.Process(server.process.pid)
    initial_cpu_seconds = sum(process.cpu_times()[:2])
    measurement = measure_task(lambda: profile_graph(server, graph), process)
    (seconds, node_seconds), cpu_seconds = measurement.result, sum(process.cpu_times()[:2]) - initial_cpu_seconds
    overhead_fraction = sum(node_seconds.values()) / seconds
    return f"{cpu_seconds:.1f} / {seconds:.1f} / {measurement.peak_bytes / 1e9:.1f} / {overhead_fraction:.0%}"


def benchmark_main_templates() -> Iterator[TableRow]:
    """Measure server CPU seconds / seconds / peak GB / Easel's fraction outside networks, at 128 px and 2 steps."""
    columns = {}
    for megapixels, frame_count in MAIN_TEMPLATE_SCALES:
        template_names = [name for name in MAIN_TEMPLATE_NAMES if frame_count or "clip" not in name]
        with start_profiled_server(megapixels, frame_count, template_names) as server:
            # Warm-up, to exclude lazy imports.
            server.run(load_reduced_graph(server, "method-leftrefill", 128, STEP_COUNT))
            title = f"{megapixels} MP" + f", or {frame_count} frames" * bool(frame_count)
            columns[title] = {
                name: measure_graph_costs(server, load_reduced_graph(server, name, 128, STEP_COUNT))
                for name in template_names
            }
    with start_profiled_server(*MAIN_TEMPLATE_SCALES[0], MAIN_TEMPLATE_NAMES) as server:
        fill_templates = [name for name in MAIN_TEMPLATE_NAMES if name.endswith("from-photo") or "fill" in name]
        for title, counts in HOLE_AND_REFERENCE_COUNTS.items():
            columns[title] = {
                name: measure_graph_costs(server, build_stress_graph(server, name, *counts)) for name in fill_templates
            }
    for name in MAIN_TEMPLATE_NAMES:
        yield {"Template": f"`{name}`", **{scale_name: column.get(name, "") for scale_name, column in columns.items()}}


def benchmark_node_overhead() -> Iterator[TableRow]:
    """Measure node overhead on full-size random SD2 at 2.4 MP and minimal steps; more steps lower these fractions."""
    with start_profiled_server(*INPUT_SCALES["Usual"][::2]) as server:
        checkpoint = server.add_model("checkpoints", get_full_size_sd2_file())
        save_tokens(
            {"clip_h": 0.02 * torch.randn(50, 1024)}, server.base_directory / "models/embeddings/random.safetensors"
        )
        for name in FULL_SIZE_WORKFLOWS:
            graph = load_graph(server, name)
            for node in graph.values():
                overrides = {
                    "ckpt_name": checkpoint,
                    "steps": 1 if "Train" in node["class_type"] else STEP_COUNT,
                    "batch": 1,
                }
                node["inputs"] |= {
                    input_name: value for input_name, value in overrides.items() if input_name in node["inputs"]
                }
                node["inputs"] |= FULL_SIZE_OVERRIDES.get(node["class_type"], {})
            seconds, node_seconds = profile_graph(server, graph)
            slowest = max(node_seconds, key=node_seconds.__getitem__)
            yield {
                "Workflow": f"`{name}`",
                "Seconds": f"{seconds:.0f}",
                "Slowest node outside networks": f"{slowest}, {node_seconds[slowest]:.2f} s",
                "Share": f"{node_seconds[slowest] / seconds:.1%}",
            }


def benchmark_memory_growth() -> Iterator[TableRow]:
    """Track the server's resident set size while cycling through four workflows, so that every run misses the cache."""
    with tempfile.TemporaryDirectory() as directory, run_server(Path(directory)) as server:
        add_test_files(server)
        template_names = "method-leftrefill", "method-ipm-scene-sd2", "method-freeinv", "method-turntable-2-turn"
        graphs = [load_reduced_graph(server, name, 128, STEP_COUNT) for name in template_names]
        for run_count in range(1, 101):
            graph = graphs[run_count % len(graphs)]
            for node in graph.values():
                node["inputs"] |= {"seed": run_count} if "seed" in node["inputs"] else {}
            server.run(graph)
            if run_count % 20 == 0:
                yield {"Runs": run_count, "MB": round(psutil.Process(server.process.pid).memory_info().rss / 1e6)}
