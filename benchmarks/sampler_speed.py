"""The time of editing, outpainting, novel views and cross-view attention, each against its baseline."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ..attention.cross_view import attend_across_views
from ..embeddings.poses import load_novel_view_tokens
from ..harness.attention_baseline import compare_with_dense_attention
from ..harness.calls import Checkpoint, call_node
from ..harness.checkpoints import get_embeddings_directory, load_miniature
from ..harness.editing import build_edit_job, decode_latent, run_inversion, sample_edited_latent
from ..harness.images import load_stereo_motorcycle
from ..harness.miniature.edits import make_held_out_edit, render_panning_video
from ..harness.miniature.products import make_held_out_product
from ..harness.outpainting import build_outpainting_job, sample_with_ipm, sample_without_ipm
from ..harness.random_models import build_random_clip, build_random_model, build_random_vae
from ..harness.reporting import TableRow
from ..harness.timing import benchmark_tasks, format_results, measure_peak_tensor_bytes, measure_task
from ..harness.token_training import generate_novel_views, redirect_comfyui_directories, train_tokens, write_turntables
from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_tensor
from ..nodes.scene import PlaceSubject, RestoreSubject
from ..samplers.freeinv.transforms import BASIC_TRANSFORMS
from ..samplers.ipm.policy import InputSpace, Policy
from ..samplers.leftrefill.novel_views import ViewSampler
from ..samplers.leftrefill.panels import WHITE, concatenate_panels
from ..samplers.leftrefill.poses import Pose, generate_orbit
from .fill_speed import load_full_size_sd2
from .freeinv_baseline import FreeInvBaseline


@cache
def load_full_size_sd15() -> Checkpoint:
    model = build_random_model("sd15", inpainting=False, narrow=False)
    checkpoint = Checkpoint(model, build_random_clip("sd15", narrow=False), build_random_vae("sd15", narrow=False))
    run_inversion(build_photo_edit_job(checkpoint, 64), steps=2)  # warm-up, to exclude model loading
    return checkpoint


def build_photo_edit_job(checkpoint: Checkpoint, side_length: int) -> dict[str, Any]:
    image = resize_tensor(load_stereo_motorcycle()[0][0, :, 120:620], Size(side_length, side_length))[None].clamp(0, 1)
    return build_edit_job(checkpoint, image, "a red motorcycle in a garage", "a blue bicycle in a garage")


def benchmark_edit() -> Iterator[TableRow]:
    """Time full-size random SD1.5 at 256 px. A first edit runs all three stages; a re-edit runs only the last."""
    checkpoint = load_full_size_sd15()
    encoding = measure_task(lambda: build_photo_edit_job(checkpoint, 256))
    job, baseline = encoding.result, FreeInvBaseline(encoding.result)
    baseline_inversion, easel_inversion = measure_task(baseline.invert_latent), measure_task(lambda: run_inversion(job))
    baseline_edit = measure_task(lambda: decode_latent(checkpoint, baseline.edit_latent(*baseline_inversion.result)))
    easel_edit = measure_task(lambda: decode_latent(checkpoint, sample_edited_latent(job)))
    for name, inversion, editing in (
        ("The authors'", baseline_inversion, baseline_edit),
        ("Easel", easel_inversion, easel_edit),
    ):
        total_seconds, baseline_seconds = (
            sum(stage.seconds for stage in (encoding, *measurements))
            for measurements in ((inversion, editing), (baseline_inversion, baseline_edit))
        )
        yield {
            "Pipeline": name,
            "Encode, invert, edit and decode, s": ", ".join(
                f"{stage.seconds:.1f}" for stage in (encoding, inversion, editing)
            ),
            "First edit": f"{baseline_seconds / total_seconds:.2f}x",
            "Re-edit": f"{baseline_edit.seconds / editing.seconds:.2f}x",
            "Peak GB": f"{editing.peak_bytes / 1e9:.2f}",
        }


def benchmark_latent_transforms() -> Iterator[TableRow]:
    """Time a 16-step inversion at 512 px with a stub network, as a fraction of 16 full-size SD1.5 passes."""
    job = build_photo_edit_job(load_full_size_sd15(), 512)
    network_seconds = 8 * measure_task(lambda: run_inversion(job, steps=2)).seconds
    stub_model = job["model"].clone()
    stub_model.set_model_unet_function_wrapper(lambda _, arguments: torch.tanh(arguments["input"]))
    # Each call clones the model, to miss the inversion cache.
    tasks = {
        transform: lambda transform=transform: run_inversion(job, model=stub_model.clone(), transform=transform)
        for transform in ("none", *BASIC_TRANSFORMS)
    }
    measurements = benchmark_tasks(dict(tasks), rounds=3)
    for transform in BASIC_TRANSFORMS:
        added_seconds = measurements[transform].seconds - measurements["none"].seconds
        yield {
            "Transform": transform,
            "Added ms": f"{1000 * added_seconds:.0f}",
            "Share": f"{added_seconds / network_seconds:.3%}",
        }


def benchmark_long_video_edit() -> Iterator[TableRow]:
    """Time TokenFlow on the miniature, inversion included. Memory is the peak of all tensors, latents included."""
    checkpoint, case = load_miniature(), make_held_out_edit(0)
    for frame_count in (16, 160):
        job = build_edit_job(
            checkpoint, render_panning_video(case, frame_count)[0], case.scene.caption, case.edited_scene.caption
        )
        task = partial(sample_edited_latent, job, editor="tokenflow")
        seconds = measure_task(partial(task, steps=4)).seconds
        peak_bytes = measure_peak_tensor_bytes(partial(task, steps=2))
        yield {
            "Frames": frame_count,
            "Seconds a frame, 4 steps": f"{seconds / frame_count:.3f}",
            "MB, 2 steps": f"{peak_bytes / 1e6:.1f}",
        }


def benchmark_attention() -> Iterator[TableRow]:
    """Time one block-causal self-attention layer of SD2's width."""
    yield from (compare_with_dense_attention(Size(32, 32), view_count) for view_count in (2, 4, 8, 16))
    yield compare_with_dense_attention(Size(32, 64), 4)


def benchmark_outpainting() -> Iterator[TableRow]:
    """Time full-size random SD2 end to end at 256 px and 20 steps. The policy is untrained, at equal cost."""
    checkpoint, product = load_full_size_sd2(), make_held_out_product(0)
    policy = Policy(InputSpace.from_model(checkpoint.model, torch.empty(1024)), 4)

    def outpaint(sample: Callable[..., Any], **settings: Any) -> Any:
        canvas, mask, placement = call_node(PlaceSubject, image=product.cutout_rgba, width=256, height=256)
        latent = sample(build_outpainting_job(checkpoint, canvas, mask, product.scene.caption), **settings)
        return call_node(RestoreSubject, image=decode_latent(checkpoint, latent), placement=placement)

    tasks = {
        "Ordinary": partial(outpaint, sample_without_ipm),
        "IPM, policy": partial(outpaint, sample_with_ipm, policy=policy),
        "IPM, drafted": partial(outpaint, sample_with_ipm),
    }
    yield from format_results("20 steps", benchmark_tasks(tasks))


def sample_every_prefix(sampler: ViewSampler, reference: torch.Tensor, poses: list[Pose]) -> torch.Tensor:
    """Generate views with no cache, resampling the whole prefix for each. `poses[0]` is the pose of `reference`."""
    panels = reference
    for view_count in range(1, len(poses)):
        relative_poses = [right.encode_relative_pose(left) for left, right in pairwise(poses[: view_count + 1])]
        canvases = concatenate_panels(panels, torch.full_like(panels, WHITE), torch.ones(panels.shape[:-1]))
        model = sampler.patch_attention(partial(attend_across_views, views=view_count, causal=True))
        latents = sampler.sample_latent(
            model, sampler.tokens.encode_poses(sampler.clip, relative_poses), *canvases, sampler.sigmas, 0
        )
        panels = torch.cat([panels, sampler.vae.decode(latents[-1:]).chunk(2, 2)[1]])
    return panels[1:]


def benchmark_novel_views(panel_size: int = 192, steps: int = 8) -> Iterator[TableRow]:
    """Time four autoregressive views on full-size random SD2, at 192 px and 8 steps."""
    with tempfile.TemporaryDirectory() as base_directory, redirect_comfyui_directories(Path(base_directory)):
        write_turntables(Path(base_directory) / "input" / "toys", 1)
        dataset_settings = {"task": "novel views", "views": 4}
        base_checkpoint = replace(load_full_size_sd2(), panel_size=panel_size)
        checkpoint = train_tokens(base_checkpoint, "toys", dataset_settings, train="tokens and LoRA", steps=1, batch=1)
    tokens = load_novel_view_tokens(get_embeddings_directory() / checkpoint.tokens, checkpoint.clip)
    sampler = ViewSampler(checkpoint.model, checkpoint.clip, checkpoint.vae, tokens, False, steps, 2.5)
    reference, poses = torch.rand(1, panel_size, panel_size, 3), generate_orbit(4, 120, 0, 0)
    tasks = {
        "Every prefix again": partial(sample_every_prefix, sampler, reference, [Pose(0), *poses]),
        "Novel Views": partial(generate_novel_views, checkpoint, reference, [Pose(0)], poses, steps=steps),
    }
    yield from format_results("4 views", benchmark_tasks(tasks))
