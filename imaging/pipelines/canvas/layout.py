"""The geometry that travels from Stitch Canvas to the sampler, Stitch Hint and Crop Right."""

from dataclasses import dataclass
from itertools import accumulate, compress

import torch

from ...core.geometry import Size
from ...core.masks import InpaintRegion
from ...core.placement import Placement
from ...core.types import Array, BoolMask
from .reference_panel import ReferencePanel


@dataclass(frozen=True, eq=False)
class TargetPanel:
    """One region of `image` to inpaint, with the `panel` and `mask` that the model is given for it."""

    image: Array
    region: InpaintRegion
    placement: Placement
    repaint_mask: BoolMask  # over the crop at full resolution, including any other regions in it
    panel: Array
    mask: BoolMask
    views: tuple[ReferencePanel, ...]
    is_view_used: tuple[bool, ...]  # a view that is unrelated to the target would blur the fill
    is_first_region: bool = True  # false if it shares `image` with the previous target

    @property
    def used_views(self) -> list[ReferencePanel]:
        return list(compress(self.views, self.is_view_used))


@dataclass(frozen=True, eq=False)
class Layout:
    """A canvas batch is target-major: every view of target 0, then every view of target 1."""

    targets: tuple[TargetPanel, ...]
    dtype: torch.dtype = torch.float32  # of the input images, which the results keep

    @property
    def image_indices(self) -> list[int]:
        """The batch index of each target's image."""
        return [count - 1 for count in accumulate(int(target.is_first_region) for target in self.targets)]

    @property
    def image_count(self) -> int:
        return self.image_indices[-1] + 1

    @property
    def view_count(self) -> int:
        """Canvases per target. With no reference there is one, which is the target's panel alone."""
        return len(self.targets[0].views) or 1

    @property
    def batch_size(self) -> int:
        return len(self.targets) * self.view_count

    @property
    def is_view_used(self) -> torch.Tensor:
        """[targets, views] booleans."""
        return torch.tensor([target.is_view_used or (True,) for target in self.targets])

    @property
    def input_batch_indices(self) -> torch.Tensor:
        """The canvas that the model is given at each batch index. The first used view replaces any unused one."""
        indices, is_used = torch.arange(self.batch_size).view_as(self.is_view_used), self.is_view_used
        return indices.where(is_used, indices.gather(1, is_used.byte().argmax(1, keepdim=True))).flatten()

    @property
    def panel_size(self) -> Size:
        return self.targets[0].placement.panel_size

    @property
    def seam_column(self) -> int:
        """The first column of the target's panel."""
        return self.panel_size.width if self.targets[0].views else 0

    @property
    def canvas_size(self) -> Size:
        return Size(self.panel_size.height, self.seam_column + self.panel_size.width)

    def validate_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Require the (B, H, W) `shape` of the input `name` to be that of this layout's canvases."""
        if shape != (self.batch_size, *self.canvas_size):
            raise ValueError(
                f"`{name}` has {shape[0]} of {Size(*shape[1:])} but `layout` describes {self.batch_size} of "
                f"{self.canvas_size}. Connect both to the same Stitch Canvas, with nothing between that resizes."
            )
