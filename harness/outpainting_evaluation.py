"""Outpainting around the miniature's held-out subjects, scored by subject expansion and scene quality."""

from dataclasses import dataclass

import torch

from ..nodes.scene import MeasureExpansion, PlaceSubject, RestoreSubject
from .calls import Checkpoint, call_node
from .editing import decode_latent
from .miniature.products import make_held_out_product, measure_background_detail
from .outpainting import build_outpainting_job

FIRST_SUBJECT_INDEX = 200  # the defaults were tuned on other subjects


@dataclass(frozen=True)
class OutpaintingScores:
    images: torch.Tensor
    expansion: torch.Tensor  # percent of the image area
    agreement: torch.Tensor  # prompt adherence, from 0 to 1
    detail: torch.Tensor  # mean gradient magnitude of the background, in 8-bit levels per pixel


class OutpaintingEvaluation:
    def __init__(self, checkpoint: Checkpoint, subject_count: int):
        self.checkpoint = checkpoint
        self.products = [make_held_out_product(FIRST_SUBJECT_INDEX + index) for index in range(subject_count)]
        side_length = checkpoint.panel_size
        outputs = [
            call_node(
                PlaceSubject, image=product.cutout_rgba, width=side_length, height=side_length, **product.position
            )
            for product in self.products
        ]
        canvases, masks, placements = zip(*outputs, strict=True)
        self.placement = sum(placements, ())
        self.job = build_outpainting_job(
            checkpoint, torch.cat(canvases), torch.cat(masks), *(product.scene.caption for product in self.products)
        )

    def score_latent(self, latent: torch.Tensor) -> OutpaintingScores:
        """Decode `latent`, which has one batch element per subject, restore the subjects and score each image."""
        decoded = decode_latent(self.checkpoint, latent)
        images, subject_masks = call_node(RestoreSubject, image=decoded, placement=self.placement, full_size=False)
        scores = []
        for product, image, subject_mask in zip(self.products, images, subject_masks, strict=True):
            result_mask = product.segment_subject(image, subject_mask > 0.5)
            expansion, _ = call_node(MeasureExpansion, subject_mask=subject_mask, result_mask=result_mask.float())
            scores.append(
                (100 * expansion, product.score_prompt_adherence(image), measure_background_detail(image, result_mask))
            )
        return OutpaintingScores(images, *torch.tensor(scores).T)
