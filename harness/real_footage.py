"""Real clips with overlays painted over them, so that a fill has a ground truth, and the measures of such a fill."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import torch

from ..imaging.core.geometry import Size
from ..imaging.core.masks import find_bounding_box
from ..imaging.core.morphology import dilate_mask, erode_mask
from ..imaging.core.resize import resize_image
from ..imaging.core.types import Array, BoolMask

FRAME_SIZE, FRAME_COUNT = Size(360, 640), 48
OVERLAYS = ("text", "logo", "moving")
SCORE_MARGIN = 8  # pixels around the mask that are scored too, so that damage there counts
MAX_SURE_DIFFERENCE = 30 / 255


def read_clip(path: Path, size: Size = FRAME_SIZE, frame_count: int = FRAME_COUNT) -> Array:
    """Return the first `frame_count` frames as float32 [T, H, W, 3], center-cropped and resized to `size`."""
    frames = []
    with av.open(str(path)) as container:
        for frame in islice(container.decode(video=0), frame_count):
            rgb = frame.to_ndarray(format="rgb24")
            height = min(len(rgb), rgb.shape[1] * size.height // size.width)
            top = (len(rgb) - height) // 2
            frames.append(resize_image(rgb[top : top + height], size))
    return np.divide(frames, 255, dtype=np.float32)


def draw_overlay_masks(overlay: str, frame_count: int = FRAME_COUNT, scale: int = 1) -> BoolMask:
    """Return [T, H, W] masks of one of `OVERLAYS`, for frames of `scale` times `FRAME_SIZE`."""
    masks = np.zeros((frame_count, scale * FRAME_SIZE.height, scale * FRAME_SIZE.width), np.uint8)
    for index, mask in enumerate(masks):
        if overlay == "text":
            origin = 150 * scale, 250 * scale
            cv2.putText(
                mask, "The quick brown fox jumps", origin, cv2.FONT_HERSHEY_SIMPLEX, 0.9 * scale, (255,), 2 * scale
            )
        elif overlay == "logo":
            mask[100 * scale : 148 * scale, 380 * scale : 452 * scale] = 255
        else:
            cv2.ellipse(mask, ((120 + 8 * index) * scale, 200 * scale), (30 * scale, 60 * scale), 0, 0, 360, (255,), -1)
    return masks > 0


def fill_with_telea(frames: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """The baseline: OpenCV's inpainting (Telea, 2004) of each frame alone, with a radius of 3."""
    filled = [
        cv2.inpaint(cv2.convertScaleAbs(frame, alpha=255), (mask > 0).view(np.uint8), 3, cv2.INPAINT_TELEA)
        for frame, mask in zip(frames.numpy(), masks.expand(len(frames), -1, -1).numpy(), strict=True)
    ]
    return torch.from_numpy(np.divide(filled, 255, dtype=np.float32))


@dataclass(frozen=True)
class OverlaidClip:
    ground_truth: Array
    masks: BoolMask

    def build_inputs(self) -> dict[str, torch.Tensor]:
        """Return Clip Fill's `frames`, which are white under the masks, and its `mask`."""
        frames = self.ground_truth.copy()
        frames[self.masks] = 1
        return {"frames": torch.from_numpy(frames), "mask": torch.from_numpy(self.masks).float()}

    def compute_psnr(self, result: torch.Tensor) -> float:
        """Return the PSNR over all frames, inside the masks dilated by `SCORE_MARGIN`."""
        is_scored = np.stack([dilate_mask(mask, SCORE_MARGIN, square=True) for mask in self.masks])
        squared_errors = np.square(result.numpy()[is_scored] - self.ground_truth[is_scored])
        return float(-10 * np.log10(squared_errors.mean()))

    def compute_detail_ratio(self, result: torch.Tensor) -> float:
        """Return the mean absolute Laplacian of `result` inside the masks, relative to the ground truth's."""
        totals = np.zeros(2)
        for *images, mask in zip(result.numpy(), self.ground_truth, self.masks, strict=True):
            if box := find_bounding_box(interior := erode_mask(mask, 1)):
                window = box.expand(1, Size(*mask.shape)).slices
                totals += [np.abs(cv2.Laplacian(image[window], -1))[interior[window]].sum() for image in images]
        return float(totals[0] / totals[1])

    def count_sure_pixels(self, result: torch.Tensor, unsure: torch.Tensor) -> tuple[int, int]:
        """Return how many masked pixels are outside `unsure`, and how many of those are wrong in some channel."""
        is_sure = self.masks & (unsure.numpy() == 0)
        differences = np.abs(result.numpy()[is_sure] - self.ground_truth[is_sure])
        return len(differences), int((differences > MAX_SURE_DIFFERENCE).any(1).sum())
