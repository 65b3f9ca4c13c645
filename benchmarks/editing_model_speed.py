"""Masked sampling on recent editing models: counted operations and time, against the stock graph with its caches on.

Random weights drift as no trained model does, so backoff is disabled. That is the schedule the trained miniature gets.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import comfy.model_management
import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher

from ..families.conditioning import Latent
from ..families.schedule import compute_sigmas
from ..harness.calls import call_node
from ..harness.editing_models import EDITING_MODELS, H3_SIGMAS, build_editing_checkpoint
from ..harness.operation_counter import OperationCounter
from ..harness.random_models import randomize_weights
from ..harness.reference_prompts import attach_references
from ..harness.reporting import TableRow
from ..harness.timing import Measurement, measure_task
from ..nodes.fill.canvas import CropRight, StitchCanvas
from ..nodes.patches import FastSampling
from ..samplers.fast import monitoring
from ..samplers.seeded import sample_latent
from .fill_speed import HAS_CUDA, build_full_size_vae, build_transformer_inputs

PROMPT_LENGTH, MASK_FRACTION, PIXELS_PER_LATENT = 64, 0.1, 16
CPU_STOCK_STEPS = 3  # a CPU times these, and extrapolates: every stock step after the first does the same work


@dataclass(frozen=True)
class ModelSize:
    config: dict[str, Any]  # besides the constructor's defaults, which are the released model's
    depths: dict[str, int]
    cpu_depths: dict[str, int]
    context_dim: int
    resolution: int = 1024
    vae_name: str | None = None


MODEL_SIZES = {
    "qwen21": ModelSize({}, {"num_layers": 32}, {"num_layers": 1}, 4096, vae_name="qwen21"),
    "flux3": ModelSize(
        {"hidden_size": 3072},
        {"depth": 5, "depth_single_blocks": 28},
        {"depth": 0, "depth_single_blocks": 1},
        20480,
        vae_name="klein",
    ),
    "h3": ModelSize(
        {"pdd_sigmas": H3_SIGMAS, "pdd_steps": 6, "token_refiner_num_layers": 1},
        {"num_layers": 50},
        {"num_layers": 1},
        5120,
        resolution=2048,
    ),
}
# (model, steps, scheduler)
CASES = [
    ("qwen21", 25, "simple"),
    ("qwen21", 40, "simple"),
    ("qwen21", 8, "turbo"),
    ("flux3", 50, "simple"),
    ("h3", 6, "simple"),
]


def build_wide_model(name: str, depths: dict[str, int], device: torch.device) -> ModelPatcher:
    narrow = EDITING_MODELS[name]
    config = {"image_model": narrow.config["image_model"]} | MODEL_SIZES[name].config | depths
    model_config = getattr(comfy.supported_models, narrow.class_name)(config)
    model_config.set_inference_dtype(torch.bfloat16 if HAS_CUDA else torch.float32, None)
    return ModelPatcher(model_config.get_model({}, device=device), device, device)


def sample_case(
    model: ModelPatcher, sigmas: torch.Tensor, context_dim: int, resolution: int, callback: Any = None
) -> None:
    """Sample a square image with `MASK_FRACTION` masked, off the token grid, and one reference of the same size."""
    latent_format, side_length = model.model.latent_format, resolution // PIXELS_PER_LATENT
    shape = (1, latent_format.latent_channels, *[1] * (latent_format.latent_dimensions - 2), side_length, side_length)
    mask, start = torch.zeros(1, 1, resolution, resolution), resolution // 3
    hole = slice(start, start + round(resolution * math.sqrt(MASK_FRACTION)))
    mask[..., hole, hole] = 1
    noise_mask = torch.nn.functional.max_pool2d(mask, PIXELS_PER_LATENT).view(1, 1, *shape[2:])
    latent: Latent = {"samples": torch.randn(shape), "noise_mask": noise_mask}
    prompt = attach_references(model, [(torch.randn(1, PROMPT_LENGTH, context_dim), {})], [torch.randn(shape)])
    with torch.inference_mode(), patch.object(monitoring, "MAX_DRIFT", math.inf):
        sample_latent(model, (prompt, prompt), latent, sigmas, 1, "euler", 0, callback)


def count_operations() -> Iterator[TableRow]:
    """Count the linear layers' and attention's operations at full width, depth and resolution."""
    for name, steps, scheduler in CASES:
        size = MODEL_SIZES[name]
        model = build_editing_checkpoint(name, **size.depths).model
        wide_network = build_wide_model(name, size.depths, torch.device("meta")).model.diffusion_model
        sigmas, counts = compute_sigmas(model, scheduler, steps), []
        runs = (model, sigmas[:2]), (model, sigmas[:3]), (call_node(FastSampling, model=model), sigmas)
        for run_model, run_sigmas in runs:
            with OperationCounter(model.model.diffusion_model, wide_network) as counter:
                sample_case(run_model, run_sigmas, EDITING_MODELS[name].context_dim, size.resolution)
            counts.append(counter.operation_count)
        first_step, step_cost, fast = counts[0], counts[1] - counts[0], counts[2]
        stock = first_step + (steps - 1) * step_cost
        yield {
            "Case": f"{name}, {steps} steps, {size.resolution} px",
            "Stock, TFLOP": f"{stock / 1e12:.0f}",
            "`fast`, TFLOP": f"{fast / 1e12:.0f}",
            "Ratio": f"{stock / fast:.2f}x",
            "Plain steps of equal cost": f"{1 + (fast - first_step) / step_cost:.1f}",
        }


def get_seconds(measurement: Measurement) -> float:
    return measurement.seconds if HAS_CUDA else measurement.cpu_seconds


@cache
def time_surrounding_nodes(vae_name: str) -> tuple[float, float]:
    """Return the seconds of (two encodes and a decode, Stitch Canvas and Crop Right) at 1 MP."""
    vae, (target, mask, reference) = build_full_size_vae(vae_name), build_transformer_inputs(1, 1024)

    def run_pixel_nodes() -> None:
        canvas, _, layout, *_ = call_node(StitchCanvas, target=target, mask=mask, reference=reference, panel_size=1024)
        call_node(CropRight, canvas=canvas, layout=layout)

    def run_vae() -> None:
        with torch.inference_mode():
            vae.encode(reference)
            vae.decode(vae.encode(target))

    vae_seconds, pixel_seconds = (
        min(get_seconds(measure_task(task)) for _ in range(1 + HAS_CUDA)) for task in (run_vae, run_pixel_nodes)
    )
    return vae_seconds, pixel_seconds


def time_stock_steps(
    model: ModelPatcher, sigmas: torch.Tensor, context_dim: int, resolution: int
) -> tuple[float, float]:
    """Return the seconds of (the first step, each later step)."""
    get_time = time.perf_counter if HAS_CUDA else time.process_time
    times = [get_time()]

    def record_time(*_: object) -> None:
        if HAS_CUDA:
            torch.cuda.synchronize()
        times.append(get_time())

    sample_case(model, sigmas if HAS_CUDA else sigmas[: CPU_STOCK_STEPS + 1], context_dim, resolution, record_time)
    return times[1] - times[0], (times[-1] - times[1]) / (len(times) - 2)


def benchmark_editing_models() -> Iterator[TableRow]:
    """Time random weights at full width: on a GPU at full depth in bfloat16; otherwise one block at 1 MP."""
    for name, size in MODEL_SIZES.items():
        depths, resolution = (size.depths, size.resolution) if HAS_CUDA else (size.cpu_depths, 1024)
        comfy.model_management.unload_all_models()
        model = build_wide_model(name, depths, comfy.model_management.get_torch_device())
        randomize_weights(model.model.diffusion_model)
        for buffer in model.model.diffusion_model.buffers():
            buffer.uniform_()
        fast_model, step_seconds = call_node(FastSampling, model=model), None
        for steps, scheduler in (case[1:] for case in CASES if case[0] == name):
            run_args = compute_sigmas(model, scheduler, steps), size.context_dim, resolution
            if HAS_CUDA:  # warm-up, to exclude kernel selection
                sample_case(fast_model, *run_args)
            if HAS_CUDA or step_seconds is None:
                step_seconds = time_stock_steps(model, *run_args)
            stock = step_seconds[0] + (steps - 1) * step_seconds[1]
            fast = get_seconds(measurement := measure_task(partial(sample_case, fast_model, *run_args)))
            row = {
                "Case": f"{name}, {steps} steps, {resolution} px, {sum(depths.values())} blocks",
                "Stock, s": f"{stock:.2f}",
                "`fast`, s": f"{fast:.2f}",
                "Speed": f"{stock / fast:.2f}x",
                "Plain steps of equal time": f"{1 + (fast - step_seconds[0]) / step_seconds[1]:.1f}",
                "Peak GPU GB": f"{measurement.peak_bytes / 1e9:.1f}" if HAS_CUDA else "",
            }
            if size.vae_name is None:
                yield row | {"VAE, s": "", "Pixel nodes, s": "", "With both, at full depth": ""}
                continue
            vae_seconds, pixel_seconds = time_surrounding_nodes(size.vae_name)
            scale = sum(size.depths.values()) / sum(depths.values())
            speed = (scale * stock + vae_seconds) / (scale * fast + vae_seconds + pixel_seconds)
            yield row | {
                "VAE, s": f"{vae_seconds:.2f}",
                "Pixel nodes, s": f"{pixel_seconds:.2f}",
                "With both, at full depth": f"{speed:.2f}x",
            }
        del model, fast_model
