"""An ideal model that outputs the ground truth at panel resolution, to measure the loss of the surrounding nodes."""

from collections.abc import Callable

import torch

from ..imaging.core.compositing import NEUTRAL_GRAY
from ..imaging.core.placement import pad_to_panel, sample_crop
from ..nodes.fill.canvas import CropRight, StitchCanvas
from .calls import call_node


def fill_with_ground_truth(
    ground_truth: torch.Tensor,
    mask: torch.Tensor,
    degrade: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    /,
    **inputs: object,
) -> torch.Tensor:
    """Run Stitch Canvas and Crop Right on `ground_truth` with `mask` grayed out, using the ideal model's output.

    `degrade` is applied to the generated panels, for example to simulate a VAE. `inputs` go to Stitch Canvas.
    """
    canvas, _, layout, *_ = call_node(
        StitchCanvas, target=ground_truth.masked_fill(mask[..., None] > 0, NEUTRAL_GRAY), mask=mask, **inputs
    )
    placements = zip(layout.image_indices, (target.placement for target in layout.targets), strict=True)
    panels = torch.stack(
        [
            torch.from_numpy(pad_to_panel(sample_crop(ground_truth[image_index].numpy(), placement), placement))
            for image_index, placement in placements
        ]
    )
    return call_node(
        CropRight,
        canvas=torch.cat([canvas[:: layout.view_count, :, : layout.seam_column], degrade(panels)], 2),
        layout=layout,
    )[0]


def run_vae_round_trip(model_id: str, images: torch.Tensor) -> torch.Tensor:
    """Encode and decode `images` [B, H, W, 3] with the pretrained VAE `model_id` from huggingface.co."""
    from diffusers import AutoencoderKL  # slow to import

    return AutoencoderKL.from_pretrained(model_id)(images.movedim(-1, 1) * 2 - 1).sample.movedim(1, -1) / 2 + 0.5
