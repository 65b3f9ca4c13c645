"""Optical flow between a video's latents, for temporal smoothing and propagation of an edit."""

from collections.abc import Container

import numpy as np
import torch
from scipy.ndimage import binary_dilation
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur

from ...imaging.core.opencv import cv2
from ...imaging.core.progress import check_cancellation

FLOW_UPSCALE_FACTOR = 4  # DIS matches patches of 8 pixels, which is too coarse at the latent's resolution
NEIGHBOR_WEIGHT = 0.8  # of the warped neighbor in the exponential moving average
WARP_ERROR_SCALE = 0.5  # an RMS error this large indicates a cut or occlusion; a latent's standard deviation is about 1
MIN_MEAN_CONFIDENCE = 0.5  # over a warped edit, for the frame to count as showing the same object
FULL_VISIBILITY_THRESHOLD = 0.95  # relative to the subject's maximum visibility in the video
MAX_FADE_FRAME_COUNT = 8  # partially visible frames, next to one without the subject, whose edit is also replaced
MIN_RELATIVE_CHANGE = 0.3  # of the video's peak change; less is only the boundary of an object outside the frame


def warp_latents(latents: torch.Tensor, flow: torch.Tensor) -> torch.Tensor:
    """Backward-warp `latents` [B, C, H, W] by `flow` [B, (dx, dy), H, W], in latent pixels."""
    check_cancellation()
    height, width = latents.shape[-2:]
    coordinates = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1)
    grid = (2 * (coordinates + flow.movedim(1, -1)) + 1) / torch.tensor([width, height]) - 1
    return functional.grid_sample(latents, grid, "bicubic", "border", align_corners=False)


def estimate_latent_flow(latent: torch.Tensor, neighbor_latent: torch.Tensor) -> torch.Tensor:
    """Return the DIS optical flow [1, 2, H, W], in latent pixels, from `latent` [C, H, W] to `neighbor_latent`.

    DIS takes one channel, so it runs on the pair's first principal component.
    """
    pair = torch.stack([latent, neighbor_latent]).movedim(1, -1)
    gray = pair @ torch.linalg.eigh(pair.flatten(0, 2).T.cov()).eigenvectors[:, -1]
    gray = functional.interpolate(gray[None], scale_factor=FLOW_UPSCALE_FACTOR, mode="bicubic")[0]
    image, neighbor_image = (255 * (gray - gray.min()) / (gray.max() - gray.min() + 1e-6)).byte().numpy()
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(image, neighbor_image, np.empty(0))
    return functional.avg_pool2d(torch.from_numpy(flow).movedim(-1, 0), FLOW_UPSCALE_FACTOR)[None] / FLOW_UPSCALE_FACTOR


class LatentFlow:
    """Optical flow, with a per-pixel confidence, from each frame of `latents` [T, C, H, W] to its two neighbors."""

    def __init__(self, latents: torch.Tensor, unedited_frames: Container[int] = ()):
        forward_pairs = [(frame, frame - 1) for frame in range(1, len(latents))]
        self.frame_pairs = []  # (frame, neighbor, flow, confidence): a forward sweep, then a backward sweep
        for frame, neighbor in (*forward_pairs, *(pair[::-1] for pair in reversed(forward_pairs))):
            if neighbor in unedited_frames:  # averaging with it would attenuate the frame's edit
                continue
            flow = estimate_latent_flow(latents[frame], latents[neighbor])
            error = (latents[frame] - warp_latents(latents[neighbor, None], flow)).square().mean(1, keepdim=True)
            confidence = (-gaussian_blur(error, 5, 1.0) / WARP_ERROR_SCALE**2).exp()
            self.frame_pairs.append((frame, neighbor, flow, confidence))

    def smooth_along_flow(self, changes: torch.Tensor) -> torch.Tensor:
        """Filter `changes` [T, C, H, W] with a motion-compensated exponential moving average, forward then backward."""
        changes = changes.clone()
        for frame, neighbor, flow, confidence in self.frame_pairs:
            changes[frame, None].lerp_(warp_latents(changes[neighbor, None], flow), NEIGHBOR_WEIGHT * confidence)
        return changes

    def propagate_edit(
        self, changes: torch.Tensor, region: torch.Tensor, visibility: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Warp `changes` and `region` into each frame whose region is empty, from a neighbor with the same object.

        Up to `MAX_FADE_FRAME_COUNT` adjacent frames with `visibility` below `FULL_VISIBILITY_THRESHOLD` are
        replaced in the same way.
        """
        is_absent = (~region.flatten(1).any(1)).numpy()
        is_partial = (visibility.flatten() < FULL_VISIBILITY_THRESHOLD).numpy()
        needs_edit = is_absent | binary_dilation(is_absent, iterations=MAX_FADE_FRAME_COUNT, mask=is_partial)
        changes, region, peak_energy = changes.clone(), region.clone(), changes.square().sum(1).amax()
        for frame, neighbor, flow, confidence in self.frame_pairs:
            if not needs_edit[frame] or needs_edit[neighbor]:
                continue
            warped_change = warp_latents(changes[neighbor, None], flow)
            energy = warped_change.square().sum(1, keepdim=True)
            is_significant = energy.amax() > MIN_RELATIVE_CHANGE**2 * peak_energy
            if is_significant and (energy * confidence).sum() > MIN_MEAN_CONFIDENCE * energy.sum():
                region[frame] = warp_latents(region[neighbor, None], flow)[0].clamp(0, 1)
                changes[frame], needs_edit[frame] = warped_change[0] * (region[frame] > 0), False
        return changes, region
