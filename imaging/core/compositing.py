"""Alpha blending. Pixels of weight 0 stay bit-identical."""

import numpy as np
import torch

from .masks import InpaintRegion
from .types import Array

INVERSE_ERROR_EXPONENT = 5
MIN_BLEND_WEIGHT = 0.03
NEUTRAL_GRAY = 0.5
# Torch runs up to this many elements on the calling thread. A threaded call can wait for a time slice on a busy CPU.
TORCH_GRAIN_SIZE = 32768


def alpha_blend(background: Array | float, foreground: Array | float, alpha: Array, out: Array | None = None) -> Array:
    """Return `background + alpha * (foreground - background)`, exact at `alpha` 0 and 1, in one threaded pass.

    The images are [H, W, C] or scalars, and `alpha` is [H, W]. `out` may be one of the images.
    """
    start, end, weight = (torch.as_tensor(x, dtype=torch.float32) for x in (background, foreground, alpha[..., None]))
    return torch.lerp(start, end, weight, out=None if out is None else torch.from_numpy(out)).numpy()


def blend_fill(image: Array, region: InpaintRegion, fill: Array) -> None:
    """Blend RGB `fill`, which covers `region.box`, into `image` in place, and make the masked pixels opaque."""
    rgb, alpha = np.split(image[region.box.slices], [3], -1)
    strip_height = max(TORCH_GRAIN_SIZE // (3 * region.box.size.width), 1)
    for top in range(0, len(rgb), strip_height):
        rows = slice(top, top + strip_height)
        torch.from_numpy(rgb[rows]).nan_to_num_()  # a NaN under the mask would survive a weight of 1
        alpha_blend(rgb[rows], fill[rows], region.weight[rows], out=rgb[rows])
    np.copyto(alpha, 1, where=region.input_mask[..., None])


def compute_inverse_error_weights(errors: Array) -> Array:
    """Return Shepard (inverse-power) blend weights for [sources, H, W] `errors`, summing to 1 at each pixel.

    Weights below `MIN_BLEND_WEIGHT` become 0, since each adds a faint double image and costs a warp.
    """
    weights = (errors.min(0) / errors) ** INVERSE_ERROR_EXPONENT
    weights = np.maximum(weights / weights.sum(0) - MIN_BLEND_WEIGHT, 0)
    return weights / weights.sum(0)
