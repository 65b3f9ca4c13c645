"""FreeInv's random transforms of the network's input latent (Bao et al., arXiv 2503.23035)."""

import random
from dataclasses import dataclass

import torch

from ...imaging.core.geometry import Size

BASIC_TRANSFORMS = ("rotate", "flip", "shuffle", "jitter")
TRANSFORMS = ("none", *BASIC_TRANSFORMS, "mixed")
FLIP_AXES = ((), (-1,), (-2,))
SHUFFLE_PATCH_SIZE = 4  # latent pixels
MAX_JITTER_OFFSET = 0.05  # 5% of a latent's standard deviation


@dataclass(frozen=True)
class Transform:
    """An invertible permutation of the last two axes of a tensor whose size is `size` or an integer multiple of it."""

    size: Size
    quarter_turns: int = 0
    flip_axes: tuple[int, ...] = ()
    shuffle_seed: int | None = None  # None disables the patch shuffle

    @property
    def is_identity(self) -> bool:
        return self == Transform(self.size)

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        shuffled = self.shuffle_patches(values, inverse=False)
        return shuffled.flip(self.flip_axes).rot90(self.quarter_turns, (-2, -1)).contiguous()

    def apply_inverse(self, values: torch.Tensor) -> torch.Tensor:
        return self.shuffle_patches(values.rot90(-self.quarter_turns, (-2, -1)).flip(self.flip_axes), inverse=True)

    def shuffle_patches(self, values: torch.Tensor, inverse: bool) -> torch.Tensor:
        """Permute the complete patches of `values`. The remainder at the right and bottom borders is unchanged."""
        row_count, column_count = (length // SHUFFLE_PATCH_SIZE for length in self.size)
        if self.shuffle_seed is None or not row_count * column_count:
            return values
        order = torch.randperm(row_count * column_count, generator=torch.Generator().manual_seed(self.shuffle_seed))
        patch_size = SHUFFLE_PATCH_SIZE * values.shape[-1] // self.size.width
        values = values.clone()
        patches = values.unfold(-2, patch_size, patch_size).unfold(-2, patch_size, patch_size)
        patches.copy_(patches.flatten(-4, -3)[..., order.argsort() if inverse else order, :, :].view(patches.shape))
        return values


@dataclass(frozen=True)
class Branch:
    """One member of FreeInv's ensemble. `offset` is added to the latent, and is not subtracted from the prediction."""

    transform: Transform
    offset: float | torch.Tensor = 0.0


def draw_branches(transform_name: str, count: int, size: Size, rng: random.Random) -> list[Branch]:
    """Draw up to `count` branches for a latent of `size`. Rotations and flips are drawn without replacement."""
    if transform_name == "mixed":
        return [draw_branches(rng.choice(BASIC_TRANSFORMS), 1, size, rng)[0] for _ in range(count)]
    if transform_name == "shuffle":
        return [Branch(Transform(size, shuffle_seed=rng.getrandbits(32))) for _ in range(count)]
    if transform_name == "jitter":
        return [Branch(Transform(size), rng.uniform(-MAX_JITTER_OFFSET, MAX_JITTER_OFFSET)) for _ in range(count)]
    choices = {
        "none": [Transform(size)],
        "rotate": [Transform(size, quarter_turns) for quarter_turns in range(4)],
        "flip": [Transform(size, flip_axes=axes) for axes in FLIP_AXES],
    }[transform_name]
    return [Branch(transform) for transform in rng.sample(choices, min(count, len(choices)))]


def count_branches(transform_name: str, requested_count: int) -> int:
    size = Size(SHUFFLE_PATCH_SIZE, SHUFFLE_PATCH_SIZE)
    return len(draw_branches(transform_name, requested_count, size, random.Random(0)))
