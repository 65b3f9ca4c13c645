"""Editing the miniature's held-out scenes, scored by edit success and background preservation."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..nodes.edit.editing import PasteEdit
from .calls import Checkpoint, call_node
from .editing import build_edit_job, concatenate_edit_jobs, decode_latent, run_edit, sample_edited_latent
from .metrics import compute_masked_psnr, format_mean_with_interval
from .miniature.edits import make_held_out_edit
from .reporting import TableRow

MAX_PSNR_DB = 58.9  # PSNR of 8-bit quantization; keeps the score of an unchanged background finite


class EditOutputs(NamedTuple):
    decoded: torch.Tensor
    region: torch.Tensor
    pasted: torch.Tensor
    mask: torch.Tensor


def interleave_batches(batches: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(batches), 1).flatten(0, 1)


class EditEvaluation:
    """`case_count` held-out edits: color edits at even indices, and shape edits at odd indices."""

    def __init__(self, checkpoint: Checkpoint, case_count: int):
        self.checkpoint, self.cases = checkpoint, [make_held_out_edit(index) for index in range(case_count)]
        self.source_images = torch.stack([case.source_image for case in self.cases])
        self.jobs = [
            build_edit_job(checkpoint, case.source_image[None], case.scene.caption, case.edited_scene.caption)
            for case in self.cases
        ]
        self.job = concatenate_edit_jobs(self.jobs)
        # All prompts in a batch must request the same kind of edit.
        self.half_batches = [concatenate_edit_jobs(self.jobs[offset::2]) for offset in (0, 1)]

    def edit_latents(self, **settings: Any) -> torch.Tensor:
        return interleave_batches(sample_edited_latent(batch, **settings) for batch in self.half_batches)

    def score_images(self, results: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each edit's success (0 or 1) and background PSNR against the source, for `results` [B, H, W, 3]."""
        is_applied = torch.tensor(
            [case.is_edit_applied(result) for case, result in zip(self.cases, results, strict=True)]
        )
        background_masks = torch.stack([case.background for case in self.cases])
        return is_applied.float(), compute_masked_psnr(results, self.source_images, background_masks).clamp(
            max=MAX_PSNR_DB
        )

    @functools.cached_property
    def default_outputs(self) -> EditOutputs:
        """The outputs of FreeInv KSampler and Paste Edit at their defaults, connected as in the template."""
        outputs = []
        for offset, batch in enumerate(self.half_batches):
            latent, region, is_recolor = run_edit(batch)
            result = decode_latent(self.checkpoint, latent["samples"])
            pasted = call_node(
                PasteEdit, original=self.source_images[offset::2], result=result, region=region, recolour=is_recolor
            )
            outputs.append((result, region, *pasted))
        return EditOutputs(*map(interleave_batches, zip(*outputs, strict=True)))

    def format_row(self, name: str, results: torch.Tensor) -> TableRow:
        is_applied, background_psnr = self.score_images(results)
        return {
            "Edit": name,
            "Made": f"{is_applied.mean():.0%}",
            "Colour / shape": f"{is_applied[::2].mean():.0%} / {is_applied[1::2].mean():.0%}",
            "Background dB": format_mean_with_interval(background_psnr),
            "Default's lead": format_mean_with_interval(
                self.score_images(self.default_outputs.decoded)[1] - background_psnr
            ),
        }

    def format_latent_row(self, name: str, latent: torch.Tensor) -> TableRow:
        return self.format_row(name, decode_latent(self.checkpoint, latent))
