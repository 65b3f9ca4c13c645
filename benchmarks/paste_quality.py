"""Paste Edit on real models' outputs, on real VAEs' reconstructions, and on synthetic edits with ground truth."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import nodes as stock
import skimage.data
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from ..harness.calls import call_node
from ..harness.editing import decode_latent
from ..harness.images import draw_contact_sheet, open_image, to_pil_image, to_tensor
from ..harness.metrics import compute_masked_psnr, compute_psnr, format_mean_with_interval
from ..harness.perfect_model import run_vae_round_trip
from ..harness.reporting import TableRow
from ..harness.server import ROOT
from ..harness.synthetic_edits import (
    apply_evening_light,
    compute_iou,
    make_ellipse_mask,
    make_latent_region,
    recolor_region,
    replace_region,
    run_paste_edit,
    select_distant_pixels,
    simulate_editor_output,
)
from ..harness.timing import measure_task
from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_tensor
from ..imaging.registration.global_registration import register_images
from ..nodes.edit.editing import PasteEdit
from .edit_quality import get_edit_evaluation

REAL_EDIT_TEMPLATES = (
    "image_qwen_image_edit",
    "image_qwen_image_edit_2509",
    "image_boogu_image_0_1_edit",
    "flux_fill_inpaint_example",
    "image_flux.1_fill_dev_OneReward",
    "image_qwen_image_edit_2509_relight",
    "image_longcat_image_edit",
)
VAE_REPOSITORIES = ("stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae")
PHOTO_LOADERS = {
    "coffee": skimage.data.coffee,
    "motorcycle": lambda: skimage.data.stereo_motorcycle()[0],
    "rocket": skimage.data.rocket,
}
MODEL_OUTPUT_SIZE = Size(880, 1184)
NOISE_SIGMA = 0.01


def load_sample_photo(name: str, size: Size) -> torch.Tensor:
    return to_tensor(ImageOps.fit(Image.fromarray(PHOTO_LOADERS[name]()), size[::-1], Image.Resampling.LANCZOS))


def find_unchanged_pixels(image: torch.Tensor, original: torch.Tensor, tolerance_levels: int = 0) -> torch.Tensor:
    """Return the mask [H, W] of pixels within `tolerance_levels` 8-bit levels of `original` after rounding."""
    return (image - original).abs().amax(-1) * 255 < tolerance_levels + 0.5


def build_local_edits(original: torch.Tensor, edit_mask: torch.Tensor) -> dict[str, torch.Tensor]:
    cat = torch.from_numpy(skimage.data.chelsea()) / 255
    return {"recolour": recolor_region(original, edit_mask), "new object": replace_region(original, edit_mask, cat)}


def evaluate_paste_real_edits() -> Iterator[TableRow]:
    """Measure the fraction of pixels unchanged (and within 2 levels) on real models' outputs in EASEL_EDITS."""
    if "EASEL_EDITS" not in os.environ:
        raise SystemExit(
            "EASEL_EDITS is unset. Set it to the `templates` directory of comfyui-workflow-templates-media-image."
        )
    columns: dict[str, list[Image.Image]] = {"Original": [], "Result": [], "Pasted": [], "Mask": []}
    # Each pair is used in both orders, which tests a removal as well as an addition.
    for name, order in itertools.product(REAL_EDIT_TEMPLATES, ((1, 2), (2, 1))):
        files = (Path(os.environ["EASEL_EDITS"], f"{name}-{number}.webp") for number in order)
        result, original = (to_tensor(open_image(file).convert("RGB")) for file in files)
        size, (pasted, mask) = Size.from_image(original), run_paste_edit(original, result)
        candidates = {
            "Paste Edit": pasted,
            "A plain resize": resize_tensor(result, size),
            "Affine realignment": torch.from_numpy(
                register_images(original.numpy(), result.numpy()).warp_to_original(result.numpy(), size)
            ),
        }
        yield {"Result": f"{name}-{order[0]}", "Read as": "whole" if mask.min() == 1 else "local"} | {
            method: "{:.1%} ({:.1%})".format(
                *(
                    find_unchanged_pixels(image, original, tolerance_levels).float().mean()
                    for tolerance_levels in (0, 2)
                )
            )
            for method, image in candidates.items()
        }
        for column, image in zip(columns.values(), (original, result, pasted, mask), strict=True):
            column.append(to_pil_image(image))
    (ROOT / "output").mkdir(exist_ok=True)
    draw_contact_sheet(columns, 350).save(ROOT / "output" / "paste-real.png")


def evaluate_paste_synthetic_edits() -> Iterator[TableRow]:
    """Paste 1 MP outputs with a 2% zoom, a shift and a color cast onto photos upscaled to 8 MP with added noise."""
    size = Size(2448, 3264)
    edit_mask = make_ellipse_mask(size)
    distant_mask = select_distant_pixels(edit_mask)
    for name in PHOTO_LOADERS:
        original = (
            load_sample_photo(name, size) + NOISE_SIGMA * torch.randn(*size, 1, generator=torch.manual_seed(0))
        ).clamp(0, 1)
        for edit, ground_truth in (
            build_local_edits(original, edit_mask) | {"relight": apply_evening_light(original)}
        ).items():
            is_local = edit != "relight"
            model_output = simulate_editor_output(ground_truth, MODEL_OUTPUT_SIZE, color_cast=is_local)
            scored_mask = edit_mask[None] | (not is_local)
            image, mask = run_paste_edit(original, model_output)
            resize_psnr = compute_masked_psnr(resize_tensor(model_output, size)[None], ground_truth[None], scored_mask)
            yield {
                "Photo": name,
                "Edit": edit,
                "Far pixels identical": f"{(image == original).all(-1)[distant_mask].float().mean():.3%}"
                if is_local
                else "",
                "Edit, dB": f"{compute_masked_psnr(image[None], ground_truth[None], scored_mask).item():.1f}",
                "A plain resize, dB": f"{resize_psnr.item():.1f}",
                "Mask's IoU": f"{compute_iou(mask > 0.5, scored_mask[0]):.2f}",
            }


def load_vae_reconstruction(vae_repository: str, name: str, image: torch.Tensor) -> torch.Tensor:
    """Return `image` encoded and decoded by the VAE, cached in output/ under `name` because it is slow on a CPU."""
    path = ROOT / "output" / f"{name}-{vae_repository.partition('/')[2]}.png"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        to_pil_image(run_vae_round_trip(vae_repository, image[None])[0]).save(path)
    return to_tensor(open_image(path))


def evaluate_paste_vae_reconstructions() -> Iterator[TableRow]:
    """Measure false changes and a recolor's mask IoU on 512x384 photos reconstructed by real VAEs."""
    size = Size(384, 512)
    edit_mask = make_ellipse_mask(size)
    for name in PHOTO_LOADERS:
        original = load_sample_photo(name, size)
        for vae_repository in VAE_REPOSITORIES:
            reconstruction = load_vae_reconstruction(vae_repository, name, original)
            edited = recolor_region(reconstruction, edit_mask)
            unchanged = {
                "The VAE alone": reconstruction,
                "With drift": simulate_editor_output(reconstruction, Size(336, 448)),
            }
            masks = {
                "Recolour": run_paste_edit(original, simulate_editor_output(edited, size))[1],
                "With `region`": run_paste_edit(original, edited, region=make_latent_region(edit_mask))[1],
            }
            yield (
                {
                    "Photo": name,
                    "VAE": vae_repository,
                    "Its dB": f"{compute_psnr(reconstruction[None], original[None]).item():.1f}",
                }
                | {
                    key: f"{(run_paste_edit(original, model_output)[0] != original).any(-1).float().mean():.2%}"
                    for key, model_output in unchanged.items()
                }
                | {key: f"{compute_iou(mask > 0.5, edit_mask):.2f}" for key, mask in masks.items()}
            )


def evaluate_paste_miniature_edits() -> Iterator[TableRow]:
    """Measure the mask's IoU with the object on the miniature's 32 recolors, given FreeInv KSampler's `region`."""
    evaluation = get_edit_evaluation()
    cases, originals, regions = (
        evaluation.cases[::2],
        evaluation.source_images[::2],
        evaluation.default_outputs.region[::2],
    )
    object_masks = [case.views[1][1] == 1 for case in cases]

    def reconstruct_images(images: torch.Tensor) -> torch.Tensor:
        reconstruction: torch.Tensor = decode_latent(
            evaluation.checkpoint, call_node(stock.VAEEncode, vae=evaluation.checkpoint.vae, pixels=images)["samples"]
        )
        return reconstruction

    def format_row(name: str, masks: torch.Tensor) -> TableRow:
        ious = torch.tensor(
            [compute_iou(mask > 0.5, edit_mask) for mask, edit_mask in zip(masks, object_masks, strict=True)]
        )
        return {
            "Mask": name,
            "IoU": format_mean_with_interval(ious),
            "Empty": f"{int((masks.amax((1, 2)) == 0).sum())} of {len(masks)}",
        }

    yield format_row("`region` itself", functional.interpolate((regions[:, None] > 0).float(), scale_factor=8)[:, 0])
    yield format_row("Found in the miniature's edit", evaluation.default_outputs.mask[::2])
    for name, results in {
        "The same without `recolour`": evaluation.default_outputs.decoded[::2],
        "Found in the true recolour, through the VAE": reconstruct_images(
            torch.stack([case.views[1][0] for case in cases])
        ),
        "Found in the VAE's round trip, with no edit": reconstruct_images(originals),
    }.items():
        yield format_row(name, call_node(PasteEdit, original=originals, result=results, region=regions)[1])


def evaluate_paste_video() -> Iterator[TableRow]:
    """Paste 24 panning 1280x720 frames with per-frame zoom, color cast and noise. Frames 9 to 12 are unedited."""
    size, frame_count, pixels_per_frame = Size(720, 1280), 24, 4
    scene = load_sample_photo("motorcycle", Size(720, 1280 + frame_count * pixels_per_frame))
    edit_mask, is_edited = make_ellipse_mask(Size.from_image(scene)), torch.arange(frame_count) // 4 != 2

    def render_pan(image: torch.Tensor) -> torch.Tensor:
        return torch.stack(
            [image[:, pixels_per_frame * frame : pixels_per_frame * frame + size.width] for frame in range(frame_count)]
        )

    def compute_frame_differences(values: torch.Tensor) -> torch.Tensor:
        """Return the motion-compensated differences between consecutive edited frames of `values`."""
        return (values[1:, :, :-pixels_per_frame] - values[:-1, :, pixels_per_frame:])[is_edited[1:] & is_edited[:-1]]

    frames, scored_mask = render_pan(scene), render_pan(edit_mask)
    for name, ground_truth in (build_local_edits(scene, edit_mask) | {"relight": apply_evening_light(scene)}).items():
        torch.manual_seed(0)
        ground_truths, perturbations = (
            torch.where(is_edited.view(-1, 1, 1, 1), render_pan(ground_truth), frames),
            torch.randn(frame_count, 2).tolist(),
        )
        model_outputs = torch.stack(
            [
                simulate_editor_output(
                    frame, Size(480, 848), 1.02 + 0.002 * zoom, color_cast=(1 + 0.2 * color_cast) * (name != "relight")
                )
                for frame, (zoom, color_cast) in zip(ground_truths, perturbations, strict=True)
            ]
        )
        model_outputs += 0.008 * torch.randn_like(model_outputs)
        start_time = time.process_time()
        images, masks = call_node(PasteEdit, original=frames, result=model_outputs)
        seconds, resized = (
            time.process_time() - start_time,
            torch.stack([resize_tensor(model_output, size) for model_output in model_outputs]),
        )
        edited_pixels = scored_mask[1:, :, :-pixels_per_frame][is_edited[1:] & is_edited[:-1]] | (name == "relight")
        flicker, resize_flicker = (
            255 * compute_frame_differences(video)[edited_pixels].square().mean().sqrt() for video in (images, resized)
        )
        flipped_fractions = compute_frame_differences(masks).abs().sum((1, 2)) / masks[0].sum()
        yield {
            "Edit": name,
            "Flicker in the edit, levels": f"{flicker:.1f}",
            "After a plain resize": f"{resize_flicker:.1f}",
            "Most of the mask that flips": f"{flipped_fractions.max():.1%}",
            "Unedited frames identical": f"{sum(map(torch.equal, images[~is_edited], frames[~is_edited]))} of 4",
            "CPU seconds a frame": f"{seconds / frame_count:.2f}",
        }


def benchmark_paste_edit() -> Iterator[TableRow]:
    """Time pasting a 1 MP model output onto a 24 MP photo, as the fastest of three rounds."""
    size = Size(4000, 6000)
    original = load_sample_photo("motorcycle", size).add_(torch.randn(*size, 1), alpha=NOISE_SIGMA).clamp_(0, 1)
    edit_mask = make_ellipse_mask(size)
    downscaled = resize_tensor(original, Size(832, 1248))
    model_output = simulate_editor_output(
        recolor_region(downscaled, make_ellipse_mask(Size.from_image(downscaled))), Size.from_image(downscaled)
    )
    change = recolor_region(downscaled, downscaled[..., 0] > 3 * downscaled[..., 1]) - downscaled
    blurred_change = torch.from_numpy(cv2.GaussianBlur(change.numpy(), (0, 0), 5))
    cases: dict[str, dict[str, Any]] = {
        "No change": {"result": simulate_editor_output(downscaled, Size.from_image(downscaled))},
        "A recolour": {"result": model_output},
        "A blurred one, with `recolour`": {"result": downscaled + blurred_change, "recolour": True},
        "A painted mask": {"result": model_output, "mask": edit_mask[None].float()},
        "A relight": {"result": simulate_editor_output(apply_evening_light(downscaled), Size.from_image(downscaled))},
    }
    for name, inputs in cases.items():
        measurements = [
            measure_task(partial(measure_cpu_seconds, partial(run_paste_edit, original, **inputs))) for _ in range(3)
        ]
        yield {
            "Edit": name,
            "Seconds": f"{min(measurement.seconds for measurement in measurements):.2f}",
            "CPU seconds": f"{min(measurement.result for measurement in measurements):.2f}",
            "OpenCV's threads": cv2.getNumThreads(),
            "Peak GB": f"{max(measurement.peak_bytes for measurement in measurements) / 1e9:.1f}",
        }


def measure_cpu_seconds(task: Callable[[], object]) -> float:
    start_time = time.process_time()
    task()
    return time.process_time() - start_time
