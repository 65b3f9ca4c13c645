"""End-to-end fill time on full-size models with random weights, against ComfyUI's stock graphs and diffusers."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import comfy.model_management
import comfy.sd
import diffusers
import nodes as stock
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import vae2_2
from comfy.ldm.wan.vae import WanVAE
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_edit_model import ReferenceLatent
from comfy_extras.nodes_flux import FluxKVCache

from ..embeddings.files import save_tokens
from ..families.schedule import compute_sigmas
from ..harness import diffusers_reference
from ..harness.calls import Checkpoint, call_node, run_fill
from ..harness.checkpoints import get_embeddings_directory
from ..harness.images import load_stereo_motorcycle
from ..harness.instruction_models import build_random_checkpoint
from ..harness.miniature.networks import VAE_LAYERS
from ..harness.random_models import (
    build_random_clip,
    build_random_model,
    build_random_vae,
    get_full_size_sd2_file,
    randomize_weights,
)
from ..harness.reporting import TableRow
from ..harness.stock_graph import build_fill_tasks
from ..harness.timing import Task, benchmark_tasks, format_results, measure_task
from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_tensor
from ..nodes.patches import FastSampling
from ..samplers.fast import monitoring
from ..samplers.seeded import sample_latent

HAS_CUDA = torch.cuda.is_available()
TRANSFORMER_RESOLUTION = 1024 if HAS_CUDA else 384
REDUCED_DEPTH_CONFIGS = {"klein": {"depth": 1, "depth_single_blocks": 1}, "qwen": {"num_layers": 2}}
LIMITED_VRAM_BYTES = 12 * 2**30

SD2_SAMPLER_SETTINGS = {"cfg": 2.5, "sampler_name": "euler_ancestral", "scheduler": "ddim_uniform"}
RANDOM_TOKENS_NAME = "random"


@cache
def load_full_size_sd2() -> Checkpoint:
    save_tokens(
        {"clip_h": 0.02 * torch.randn(50, 1024)}, get_embeddings_directory() / f"{RANDOM_TOKENS_NAME}.safetensors"
    )
    model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(
        str(get_full_size_sd2_file()), embedding_directory=[str(get_embeddings_directory())]
    )
    checkpoint = Checkpoint(model, clip, vae, tokens=f"{RANDOM_TOKENS_NAME}.safetensors", panel_size=64)
    run_fill(checkpoint.build_fill_job(*load_stereo_motorcycle()), steps=1)  # warm-up, to exclude model loading
    return checkpoint


def build_diffusers_task(checkpoint: Checkpoint, steps: int) -> Task:
    """Return a task that runs diffusers' inpainting pipeline. Canvas building and compositing are not timed."""
    job = checkpoint.build_fill_job(*load_stereo_motorcycle())
    networks = (
        diffusers_reference.build_sd_vae([128, 256, 512, 512], 2),
        diffusers_reference.build_sd2_text_encoder(23, 4096),
        None,
        diffusers_reference.build_sd2_unet(320),
    )
    pipeline = diffusers.StableDiffusionInpaintPipeline(
        *networks, diffusers_reference.build_ddim_scheduler(), None, None, None, False
    )
    pipeline.to(checkpoint.model.load_device, checkpoint.model.model_dtype()).set_progress_bar_config(disable=True)
    inputs = {"image": job["canvas"].movedim(-1, 1), "mask_image": job["mask"], **job["layout"].canvas_size._asdict()}

    def run_pipeline() -> Any:
        token_ids = torch.zeros(2, 77, dtype=torch.long, device=pipeline.device)
        positive, negative = pipeline.text_encoder(token_ids)[0].chunk(2)
        prompts = {"prompt_embeds": positive, "negative_prompt_embeds": negative}
        return pipeline(**inputs, **prompts, num_inference_steps=steps, guidance_scale=2.5, eta=1.0, output_type="pt")

    return run_pipeline


def build_sd2_tasks(panel_size: int, reference_count: int, steps: int) -> dict[str, Task]:
    return build_fill_tasks(
        replace(load_full_size_sd2(), panel_size=panel_size), reference_count, steps=steps, **SD2_SAMPLER_SETTINGS
    )


def exclude_task(tasks: dict[str, Task], excluded_name: str) -> dict[str, Task]:
    return {name: task for name, task in tasks.items() if name != excluded_name}


def benchmark_short_fill() -> Iterator[TableRow]:
    """Time random SD2 with 256 px panels and one reference, best of two. Memory includes every graph's models."""
    diffusers_tasks = {"diffusers": build_diffusers_task(replace(load_full_size_sd2(), panel_size=256), 4)}
    yield from format_results(
        "4 steps", benchmark_tasks(exclude_task(build_sd2_tasks(256, 1, 4), "Easel fast") | diffusers_tasks, rounds=2)
    )


def benchmark_fast_mode(build_tasks: Callable[..., dict[str, Task]], steps: int) -> Iterator[TableRow]:
    """Time `fast` and the stock graph at `steps`, after one `exact` step that loads the model and gives its memory."""
    yield from format_results("1 step", benchmark_tasks({"Easel exact": build_tasks(steps=1)["Easel exact"]}))
    yield from format_results(f"{steps} steps", benchmark_tasks(exclude_task(build_tasks(steps=steps), "Easel exact")))


def benchmark_one_reference() -> Iterator[TableRow]:
    """Time full-size random SD2 with 256 px panels and one reference."""
    yield from benchmark_fast_mode(partial(build_sd2_tasks, 256, 1), 50)


def benchmark_four_references() -> Iterator[TableRow]:
    """Time full-size random SD2 with 256 px panels and four references. The stock graph samples five panels at once."""
    yield from benchmark_fast_mode(partial(build_sd2_tasks, 256, 4), 50)


def benchmark_one_reference_512() -> Iterator[TableRow]:
    """Time full-size random SD2 with 512 px panels and one reference."""
    yield from benchmark_fast_mode(partial(build_sd2_tasks, 512, 1), 50)


def benchmark_family(family: str, model: Any, panel_size: int, **sampler_settings: Any) -> Iterator[TableRow]:
    """Time `model` at 20 steps. All graphs share the same shallow text encoders."""
    checkpoint = Checkpoint(
        model, build_random_clip(family), build_random_vae(family, narrow=False), panel_size=panel_size
    )
    parameter_count = sum(parameter.numel() for parameter in model.model.parameters())
    for row in benchmark_fast_mode(
        partial(build_fill_tasks, checkpoint, 1, sampler_name="euler", **sampler_settings), 20
    ):
        yield {"Parameters": f"{parameter_count / 1e9:.1f}B", **row}


def benchmark_sdxl() -> Iterator[TableRow]:
    """Time the full SDXL inpainting U-Net with 256 px panels."""
    model = build_random_model("sdxl", narrow=False, dtype=comfy.model_management.unet_dtype())
    yield from benchmark_family("sdxl", model, 256, cfg=8.0, scheduler="normal")


def benchmark_flux() -> Iterator[TableRow]:
    """Time Flux Fill at full width with 7 of 19 double and 14 of 38 single blocks (17 GB), with 128 px panels."""
    model = build_random_model(
        "flux", narrow=False, dtype=comfy.model_management.unet_dtype(), depth=7, depth_single_blocks=14
    )
    yield from benchmark_family("flux", model, 128, cfg=1.0, scheduler="simple")


def build_full_size_vae(name: str) -> comfy.sd.VAE:
    """Return a random Qwen, Qwen 2.1 or Flux.2 VAE through ComfyUI's loader, which detects the type."""
    if name == "qwen":
        network = WanVAE(96, 16, temperal_downsample=[False, True, True])
    elif name == "qwen21":
        layers = {"dim_mult": [1, 2, 4, 8, 8], "temperal_downsample": [False, True, True, True], "temporal_kernel": 1}
        network = vae2_2.WanVAE(dim=96, dec_dim=144, z_dim=64, image_channels=4, patch_size=1, **layers)
    else:
        config = {"z_channels": 32, "ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "batch_norm_latent": True}
        network = AutoencoderKL(embed_dim=32, ddconfig=VAE_LAYERS | config)
    randomize_weights(network)
    return comfy.sd.VAE(network.state_dict())


def build_transformer_checkpoint(name: str, full_depth: bool = HAS_CUDA) -> Checkpoint:
    dtype = torch.float16 if HAS_CUDA and name == "klein" else torch.bfloat16  # Qwen overflows in float16
    model, clip, stub_vae = build_random_checkpoint(
        name, narrow=False, dtype=dtype, **{} if full_depth else REDUCED_DEPTH_CONFIGS[name]
    )
    # With only two blocks, a full-size VAE would dominate the time.
    return Checkpoint(
        model, clip, build_full_size_vae(name) if HAS_CUDA else stub_vae, panel_size=TRANSFORMER_RESOLUTION
    )


def build_transformer_inputs(
    reference_count: int, side_length: int = TRANSFORMER_RESOLUTION
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return a square target, a mask that covers 10% of it, and `reference_count` references."""
    target, _, reference = load_stereo_motorcycle()
    target, reference = (
        resize_tensor(image[0], Size(side_length, side_length)).clamp(0, 1)[None] for image in (target, reference)
    )
    mask = torch.zeros(1, side_length, side_length)
    hole_slice = slice(side_length // 3, side_length // 3 + round(side_length * math.sqrt(0.1)))
    mask[:, hole_slice, hole_slice] = 1
    return target, mask, torch.cat([reference.roll(16 * index, 2) for index in range(reference_count)])


def run_stock_template(
    checkpoint: Checkpoint, model: Any, inputs: tuple[torch.Tensor, ...], steps: int, cfg: float
) -> Any:
    """Run the official template from VAE Encode to VAE Decode, with Set Latent Noise Mask."""
    (target, mask, references), prompts, vae = inputs, list(checkpoint.encode_fill_prompts().values()), checkpoint.vae
    for reference in references.split(1):
        latent = call_node(stock.VAEEncode, vae=vae, pixels=reference)
        prompts = [call_node(ReferenceLatent, conditioning=prompt, latent=latent) for prompt in prompts]
    latent = call_node(stock.SetLatentNoiseMask, samples=call_node(stock.VAEEncode, vae=vae, pixels=target), mask=mask)
    sigmas = compute_sigmas(model, "simple", steps, latent=latent["samples"])
    samples = sample_latent(model, (prompts[0], prompts[1]), latent, sigmas, cfg, "euler", 0)
    return call_node(stock.VAEDecode, vae=vae, samples={"samples": samples})


def run_easel_graph(checkpoint: Checkpoint, inputs: tuple[torch.Tensor, ...], steps: int, cfg: float) -> Any:
    job = checkpoint.build_fill_job(*inputs, zoom=False, grow=0, blend=0)
    return run_fill(job, steps=steps, cfg=cfg, sampler_name="euler", scheduler="simple", speed="fast")


def build_transformer_tasks(checkpoint: Checkpoint, reference_count: int, steps: int, cfg: float) -> dict[str, Task]:
    inputs, base_model = build_transformer_inputs(reference_count), checkpoint.model
    patches = {"Fast Sampling": FastSampling, "EasyCache": EasyCacheNode, "Flux KV Cache": FluxKVCache}
    models = {"stock": base_model} | {name: call_node(node, model=base_model) for name, node in patches.items()}
    tasks: dict[str, Task] = {
        name: partial(run_stock_template, checkpoint, model, inputs, steps, cfg) for name, model in models.items()
    }
    return tasks | {
        f"stock, {max(steps // 5, 2)} steps": partial(
            run_stock_template, checkpoint, base_model, inputs, max(steps // 5, 2), cfg
        ),
        "Stitch Canvas to Crop Right, `fast`": partial(run_easel_graph, checkpoint, inputs, steps, cfg),
    }


def benchmark_transformer(
    checkpoint: Checkpoint, *cases: tuple[int, int, float], task_names: Container[str] = ()
) -> Iterator[TableRow]:
    """Time each of `cases` (reference count, steps, CFG) on the tasks in `task_names`, or on all if it is empty."""

    def select_tasks(reference_count: int, steps: int, cfg: float) -> dict[str, Task]:
        return {
            name: task
            for name, task in build_transformer_tasks(checkpoint, reference_count, steps, cfg).items()
            if not task_names or name in task_names
        }

    for reference_count, steps, cfg in cases:
        # Warm-up, to exclude model loading and GPU kernel selection.
        benchmark_tasks(
            select_tasks(reference_count, 3, cfg)
            if HAS_CUDA
            else {"stock": select_tasks(reference_count, 1, cfg)["stock"]}
        )
        with patch.object(monitoring, "MAX_DRIFT", math.inf):  # random weights would trigger backoff
            measurements = benchmark_tasks(select_tasks(reference_count, steps, cfg))
        yield from format_results(
            f"{reference_count} references, {steps} steps, CFG {cfg:g}",
            measurements,
        )


def benchmark_klein() -> Iterator[TableRow]:
    """Time Klein 4B: on a GPU at full depth in float16 at 1 MP; on a CPU, two blocks at 384 px with a stub VAE."""
    guided_cases = [(1, 20, 5.0), (4, 20, 5.0)] if HAS_CUDA else []
    yield from benchmark_transformer(
        build_transformer_checkpoint("klein"), (1, 4, 1.0), (1, 20, 1.0), (4, 20, 1.0), *guided_cases
    )


def benchmark_klein_full_depth() -> Iterator[TableRow]:
    """Time all 25 blocks of Klein 4B against the stock graph only. On a CPU this takes about an hour."""
    cases = (4, 20, 1.0), (1, 20, 1.0), (1, 4, 1.0)
    yield from benchmark_transformer(
        build_transformer_checkpoint("klein", full_depth=True), *cases, task_names=("stock", "Fast Sampling")
    )


def benchmark_qwen() -> Iterator[TableRow]:
    """Time Qwen-Image-Edit: on a GPU at full depth in bfloat16 at 1 MP; on a CPU, two blocks at 384 px, stub VAE."""
    yield from benchmark_transformer(build_transformer_checkpoint("qwen"), (1, 20, 1.0), (1, 4, 1.0))


def benchmark_limited_vram() -> Iterator[TableRow]:
    """Time Klein 4B in float16 at 1 MP with one reference, with only 12 GiB of VRAM free. Requires CUDA."""
    checkpoint = build_transformer_checkpoint("klein")
    checkpoint.model.model.cpu()
    comfy.model_management.unload_all_models()
    torch.cuda.empty_cache()
    reserved_memory = torch.empty(
        max(torch.cuda.mem_get_info()[1] - LIMITED_VRAM_BYTES, 0), dtype=torch.uint8, device="cuda"
    )
    for steps, cfg in ((4, 1.0), (20, 5.0)):
        tasks = build_transformer_tasks(checkpoint, 1, steps, cfg)
        with patch.object(monitoring, "MAX_DRIFT", math.inf):
            measurements = {name: measure_task(tasks[name]) for name in ("stock", "stock", "Fast Sampling")}
        net_measurements = {
            name: replace(measurement, peak_bytes=measurement.peak_bytes - len(reserved_memory))
            for name, measurement in measurements.items()
        }
        yield from format_results(f"{steps} steps, CFG {cfg:g}", net_measurements)
