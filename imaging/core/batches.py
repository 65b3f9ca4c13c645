"""Indexing and copying along the batch axis."""

from collections.abc import Sequence

import numpy as np
import torch

from .progress import track_progress
from .types import Array


def copy_images(images: Sequence[Array] | Array, batch_size: int) -> Array:
    """Return [`batch_size`, H, W, C] in which each of `images` fills an equal run of consecutive items."""
    # NumPy requests huge pages, which makes the first write to a large image several times faster than torch's.
    batch = np.empty((batch_size, *images[0].shape), np.float32)
    for index in track_progress(range(batch_size), 0.05):
        torch.from_numpy(batch[index]).copy_(torch.from_numpy(images[index * len(images) // batch_size]))
    return batch


def get_batch_item[T: Array | torch.Tensor](batch: T, index: int) -> T:
    """Return item `index` of `batch`, broadcasting a batch of one."""
    return batch[index % len(batch)]  # type: ignore[return-value]


def split_range(indices: range, chunk_size: int) -> list[range]:
    return [indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)]


def map_frames_to_latents(frame_count: int, latent_count: int) -> torch.Tensor:
    """Return each frame's latent index. A causal video VAE encodes the first frame alone and the rest in groups."""
    return -(-torch.arange(frame_count) * (latent_count - 1) // max(1, frame_count - 1))
