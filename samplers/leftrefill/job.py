"""The inputs that the LeftRefill sampling nodes share."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ...families.conditioning import Conditioning
from ...imaging.core.mask_inputs import parse_masks
from ...imaging.pipelines.canvas.layout import Layout

type ConditioningMode = Literal["auto", "canvas", "references", "target and references"]


@dataclass(frozen=True, eq=False)
class RefillJob:
    """Field names are socket names."""

    model: ModelPatcher
    vae: VAE
    positive: Conditioning
    negative: Conditioning
    canvas: torch.Tensor
    mask: torch.Tensor
    layout: Layout
    show: ConditioningMode = "auto"
    clip: CLIP | None = None

    def split_by_target(self) -> list["RefillJob"]:
        """Return one job per target of `layout`."""
        self.layout.validate_shape("canvas", tuple(self.canvas.shape[:-1]))
        self.layout.validate_shape("mask", tuple((all_masks := parse_masks(self.mask, "mask")).shape))
        canvases, masks = (batch.split(self.layout.view_count) for batch in (self.canvas, all_masks))
        return [
            replace(self, canvas=canvas, mask=mask, layout=Layout((replace(target, is_first_region=True),)))
            for target, canvas, mask in zip(self.layout.targets, canvases, masks, strict=True)
        ]
