"""Edit success and background preservation on the miniature's held-out scenes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import nodes as stock
import torch

from ..harness.calls import call_node
from ..harness.checkpoints import load_miniature
from ..harness.edit_evaluation import EditEvaluation
from ..harness.editing import build_edit_job, decode_latent, sample_edited_latent
from ..harness.images import save_contact_sheet
from ..harness.metrics import format_mean_with_interval
from ..harness.miniature.edits import compute_flicker, make_held_out_edit, render_panning_video
from ..harness.reporting import TableRow
from ..samplers.freeinv.tokenflow import TokenFlow
from .freeinv_baseline import FreeInvBaseline

CASE_COUNT, VIDEO_COUNT, FRAME_COUNT = 64, 6, 8


@functools.cache
def get_edit_evaluation() -> EditEvaluation:
    return EditEvaluation(load_miniature(), CASE_COUNT)


def evaluate_editors() -> Iterator[TableRow]:
    """Edit the color of 32 scenes and the shape of 32 others, varying one setting per row."""
    evaluation = get_edit_evaluation()
    yield evaluation.format_row("Default (`plug_and_play`)", evaluation.default_outputs.decoded)
    yield evaluation.format_row("Default, after Paste Edit", evaluation.default_outputs.pasted)
    prompt_to_prompt_latent = torch.cat(
        [sample_edited_latent(job, editor="prompt_to_prompt") for job in evaluation.jobs]
    )
    yield evaluation.format_latent_row("`prompt_to_prompt`", prompt_to_prompt_latent)
    for editor in ("masactrl", "none"):
        yield evaluation.format_latent_row(f"`{editor}`", evaluation.edit_latents(editor=editor))
    for editor in ("plug_and_play", "none"):
        yield evaluation.format_latent_row(
            f"`{editor}`, `rotate`", evaluation.edit_latents(editor=editor, transform="rotate")
        )
    yield evaluation.format_latent_row("The VAE alone, no edit", evaluation.job["latent"]["samples"])
    ground_truth_latent = call_node(
        stock.VAEEncode,
        vae=evaluation.checkpoint.vae,
        pixels=torch.stack([case.views[1][0] for case in evaluation.cases]),
    )
    yield evaluation.format_latent_row("The true edit, through the VAE", ground_truth_latent["samples"])
    columns = {}
    for index, (case, result) in enumerate(zip(evaluation.cases[:6], evaluation.default_outputs.pasted, strict=False)):
        subject = case.edited_scene.solids[0]
        columns[f"to {subject.color_name} {subject.shape} ({index + 1})"] = [case.source_image, result]
    save_contact_sheet(
        "edit", columns, "The first six held-out scenes, on Easel's miniature test model. Not Stable Diffusion."
    )


def evaluate_edit_baselines() -> Iterator[TableRow]:
    """Run the baselines on the scenes of `editors`, sweeping each toward the default's success rate."""
    evaluation = get_edit_evaluation()
    for cfg in (2.0, 3.0, 5.0):
        unmasked_latent = sample_edited_latent(
            evaluation.job, solver="ddim", steps=50, editor="none", preserve=0.0, cfg=cfg
        )
        yield evaluation.format_latent_row(f"DDIM inversion, 50 steps, CFG {cfg:g}", unmasked_latent)
    masked_latent = sample_edited_latent(
        evaluation.job, solver="ddim", editor="none", preserve=0.0, mask=evaluation.default_outputs.region
    )
    yield evaluation.format_latent_row("DDIM inversion with the default's region, steps and CFG", masked_latent)
    linked_inputs = {name: evaluation.job[name] for name in ("model", "positive", "negative")} | {
        "latent_image": evaluation.job["latent"]
    }
    for denoise in (0.5, 0.7, 0.9):
        yield evaluation.format_latent_row(
            f"img2img, denoise {denoise}", call_node(stock.KSampler, **linked_inputs, denoise=denoise)["samples"]
        )
    baseline = FreeInvBaseline(evaluation.job)
    yield evaluation.format_latent_row("The authors' pipeline", baseline.edit_latent(*baseline.invert_latent()))


def evaluate_outline_overlap() -> Iterator[TableRow]:
    """Measure the IoU of the edited object with the original over the 32 color edits, where it should be 1."""
    evaluation = get_edit_evaluation()
    for name, results in {
        "From the sampler": evaluation.default_outputs.decoded,
        "After Paste Edit": evaluation.default_outputs.pasted,
    }.items():
        pairs = list(zip(evaluation.cases[::2], results[::2], strict=True))
        yield {
            "Edit": name,
            "Made": f"{sum(case.is_edit_applied(result) for case, result in pairs) / len(pairs):.0%}",
            "Intersection over union": format_mean_with_interval(
                torch.tensor([case.compute_subject_iou(result) for case, result in pairs])
            ),
        }


def evaluate_video_edits() -> Iterator[TableRow]:
    """Edit six 8-frame videos that pan by 3 px per frame. Both columns are mean squared errors times 10,000."""
    checkpoint, scenes = load_miniature(), []
    for case in map(make_held_out_edit, range(VIDEO_COUNT)):
        frames, shifts = render_panning_video(case, FRAME_COUNT)
        scenes.append(
            (frames, shifts, build_edit_job(checkpoint, frames, case.scene.caption, case.edited_scene.caption))
        )

    def edit_without_flow_smoothing(job: dict[str, Any]) -> Any:
        with patch.object(TokenFlow, "flow_smoothing_end", 0):
            return sample_edited_latent(job, editor="tokenflow")

    edit_functions: dict[str, Callable[[dict[str, Any]], Any]] = {
        "Frame by frame": sample_edited_latent,
        "`tokenflow`": functools.partial(sample_edited_latent, editor="tokenflow"),
        "Its tokens alone": edit_without_flow_smoothing,
        "The VAE alone, no edit": lambda job: job["latent"]["samples"],
    }
    for name, edit_video in edit_functions.items():
        results = [(decode_latent(checkpoint, edit_video(job)), frames, shifts) for frames, shifts, job in scenes]
        flickers = 1e4 * torch.tensor([compute_flicker(result, shifts) for result, _, shifts in results])
        edit_magnitudes = 1e4 * torch.stack([(result - frames).square().mean() for result, frames, _ in results])
        yield {
            "Edit": name,
            "Flicker": format_mean_with_interval(flickers),
            "Size of the edit": f"{edit_magnitudes.mean():.0f}",
        }
