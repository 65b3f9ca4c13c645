"""LeftRefill's attention map: attention from the masked target tokens to the reference tokens, summed over layers."""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch.nn import functional

from ...attention.intercept import AttentionCall
from ...families.conditioning import Latent
from ...families.presets import SamplerSettings
from ...imaging.core.geometry import Size
from ...imaging.core.progress import check_cancellation
from ...imaging.core.resize import resize_tensor
from .job import RefillJob
from .refill import prepare_refill, sample_refill

# Queries are subsampled evenly from the mask. More barely change the map, and cost memory on large canvases.
MAX_QUERY_COUNT = 256
# The "hot" colormap: red, green and blue saturate in that order, giving black, red, yellow and white.
COLORMAP_CHANNEL_OFFSETS = torch.tensor([0.0, 1.0, 2.0])


class AttentionMapRecorder:
    """Heatmaps of one sampling run. `latent_masks` [B, h, w] has each canvas's target mask at latent resolution."""

    def __init__(self, latent_masks: torch.Tensor):
        self.latent_masks, self.heatmaps_by_sigma = latent_masks, dict[float, torch.Tensor]()

    def record_attention(
        self, call: AttentionCall, query: torch.Tensor, key: torch.Tensor, references: Sequence[tuple[slice, Size]]
    ) -> None:
        """Add one layer's mean attention, from masked queries to reference keys, to the current sigma's heatmap.

        `query` is [B, ..., h, w, C]. `references` has each view's range in `key` and its grid size. Only the
        positive prompt is recorded.
        """
        (height, width), view_count = query.shape[-3:-1], len(references)
        token_masks = functional.adaptive_max_pool2d(self.latent_masks[::view_count], (height, width)).flatten(1)
        heatmaps = self.heatmaps_by_sigma.setdefault(
            float(call.options["sigmas"][0]), torch.zeros_like(self.latent_masks)
        )
        for batch_index in range(len(query)):
            prompt_index, target_index = divmod(batch_index, len(token_masks))
            query_indices = token_masks[target_index].nonzero()[:, 0]
            if call.options["cond_or_uncond"][prompt_index] != 0 or not len(query_indices):
                continue
            query_indices = query_indices[:: math.ceil(len(query_indices) / MAX_QUERY_COUNT)].to(query.device)
            # The dot product over the concatenated heads equals the sum of the per-head logits.
            queries = rearrange(query[batch_index], "... h w c -> (h w) (... c)")[query_indices].float()
            keys = rearrange(key[batch_index], "... token c -> token (... c)").float()
            weights = (queries @ keys.T / math.sqrt(call.head_count * keys.shape[1])).softmax(1).mean(0)
            density = torch.stack([weights[rows].view(grid) * math.prod(grid) for rows, grid in references])[None].cpu()
            heatmaps.split(view_count)[target_index].add_(
                functional.interpolate(density, self.latent_masks.shape[1:], mode="bilinear")[0]
            )


def sample_and_draw_attention(job: RefillJob, settings: SamplerSettings) -> tuple[Latent, torch.Tensor, torch.Tensor]:
    """Sample `job` and return (latent, one heatmap per target, one heatmap per target and step).

    A heatmap is an image [H, view_count * W, 3] that contains all the reference panels of its target.
    """
    layout, masks = job.layout, torch.stack([torch.from_numpy(target.mask).float() for target in job.layout.targets])
    if not layout.seam_column:
        raise ValueError("`layout` has no reference to draw the map on. Connect `reference` on Stitch Canvas.")
    latent_masks = functional.max_pool2d(masks, job.vae.spacial_compression_encode())
    recorder = AttentionMapRecorder(latent_masks.repeat_interleave(layout.view_count, 0))
    latent = sample_refill(prepare_refill(job, settings.denoise, recorder.record_attention), settings)
    heatmaps = torch.stack(list(recorder.heatmaps_by_sigma.values())) * layout.is_view_used.view(-1, 1, 1)
    heatmaps = rearrange(heatmaps, "step (target view) h w -> target step h w view", view=layout.view_count)
    targets = list(
        zip(job.canvas[:, :, : layout.panel_size.width, :3].float().split(layout.view_count), heatmaps, strict=True)
    )
    summed_images = [draw_heatmap(panels, step_heatmaps.sum(0)) for panels, step_heatmaps in targets]
    step_images = [draw_heatmap(panels, heatmap) for panels, step_heatmaps in targets for heatmap in step_heatmaps]
    return latent, torch.stack(summed_images), torch.stack(step_images)


def draw_heatmap(references: torch.Tensor, heatmap: torch.Tensor) -> torch.Tensor:
    """Overlay `heatmap` [h, w, V] on `references` [V, H, W, 3], and return the views side by side, [H, V * W, 3].

    `heatmap` is min-max normalized over its positive values, which excludes the unused views.
    """
    check_cancellation()
    # Softmax weights are never zero. Subtract the minimum, or the overlay would cover the references.
    heatmap = (heatmap - heatmap.where(heatmap > 0, heatmap.max()).min()).clamp(min=0)
    heatmap = resize_tensor(
        (heatmap / heatmap.max().clamp(min=1e-30)).square(), Size.from_image(references), "bilinear"
    )
    heatmap = rearrange(heatmap, "h w view -> h (view w) 1")
    dimmed_gray = 0.7 * rearrange(references, "view h w c -> h (view w) c").mean(-1, keepdim=True)
    return torch.lerp(dimmed_gray, (2.6 * heatmap - COLORMAP_CHANNEL_OFFSETS).clamp(0, 1), 0.8 * heatmap)
