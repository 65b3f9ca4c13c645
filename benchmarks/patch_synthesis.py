"""Aligned Fill with no reference against PyPatchMatch, which must be installed: `pip install PyPatchMatch`."""

import csv
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from ..harness.calls import call_node
from ..harness.fill_evaluation import PAIRS_DIRECTORY, make_hole_mask, score_fill
from ..harness.images import open_image, to_tensor
from ..harness.reporting import TableRow
from ..harness.timing import benchmark_tasks, measure_cpu_time
from ..imaging.core.conversion import to_uint8
from ..imaging.core.geometry import Size, get_size, scale_size
from ..imaging.core.masks import find_bounding_box
from ..imaging.core.morphology import dilate_mask
from ..imaging.core.resize import resize_image
from ..nodes.fill.aligned import AlignedFill
from .perceptual_distance import compute_perceptual_distance

LONG_SIDE = 1024
HOLE_HALF_HEIGHT = 0.09  # of the shorter side
HELD_OUT_SEED, HELD_OUT_COUNT = 2025, 20
DEFAULT_GROW = 8
LARGE_SIZE = Size(4000, 6000)
MISSING_PHOTOS: TableRow = {"Skipped": "set EASEL_PAIRS to a directory of photos, with a single-photo.csv beside it"}

type Hole = tuple[Path, float, float]  # a photo, and the hole's center as fractions of its width and height


def fill_with_patchmatch(target: torch.Tensor, mask: torch.Tensor, grow: int) -> torch.Tensor:
    """Run PyPatchMatch with `patch_size` 3 on the hole's box grown by its height."""
    hole_mask, result = dilate_mask(mask[0].numpy() > 0, grow), target.clone()
    box = find_bounding_box(hole_mask)
    assert box is not None
    crop = box.expand(box.size.height, get_size(hole_mask)).slices
    inpaint = importlib.import_module("patchmatch.patch_match").inpaint
    result[0][crop] = torch.from_numpy(inpaint(to_uint8(target[0][crop].numpy()), hole_mask[crop], patch_size=3)) / 255
    return result


def fill_with_easel(target: torch.Tensor, mask: torch.Tensor, grow: int) -> torch.Tensor:
    image: torch.Tensor = call_node(AlignedFill, target=target, mask=mask, grow=grow)[0]
    return image


FILLS: dict[str, Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]] = {
    "PyPatchMatch": fill_with_patchmatch,
    "Aligned Fill": fill_with_easel,
}


def read_listed_holes(directory: Path) -> list[Hole]:
    rows = csv.DictReader((directory.parent / "single-photo.csv").read_text(encoding="utf-8").splitlines())
    return [(directory / row["photo"], float(row["x"]), float(row["y"])) for row in rows]


def draw_held_out_holes(directory: Path) -> list[Hole]:
    """Return one seeded hole in each of `HELD_OUT_COUNT` photos, below the top 30%, which is mostly sky."""
    rng, photos = np.random.default_rng(HELD_OUT_SEED), sorted(directory.glob("*.[jp][pn]g"))
    indices = rng.permutation(len(photos))[:HELD_OUT_COUNT]
    return [(photos[index], rng.uniform(0.1, 0.9), rng.uniform(0.3, 0.88)) for index in indices]


def load_hole(hole: Hole, size: Size | None = None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the ground truth, the target with a gray hole, and the mask, at `size` or at most `LONG_SIDE`."""
    path, x, y = hole
    pixels = to_tensor(open_image(path).convert("RGB")).numpy()
    size = size or scale_size(get_size(pixels), min(LONG_SIDE / max(pixels.shape), 1))
    image, mask = torch.from_numpy(resize_image(pixels, size))[None], make_hole_mask(size, x, y, HOLE_HALF_HEIGHT)
    return image, image.masked_fill(mask[..., None] > 0, 0.5), mask


def benchmark_quality() -> Iterator[TableRow]:
    """Score both fills inside the hole, on the exact mask and on the mask grown as the node grows it by default."""
    if not PAIRS_DIRECTORY:
        yield MISSING_PHOTOS
        return
    for set_name, list_holes in (("Listed", read_listed_holes), ("Held out", draw_held_out_holes)):
        cases = [load_hole(hole) for hole in list_holes(Path(PAIRS_DIRECTORY))]
        for grow in (0, DEFAULT_GROW):
            for name, fill in FILLS.items():
                rows = []
                for image, target, mask in cases:
                    result, seconds = measure_cpu_time(partial(fill, target, mask, grow))
                    distance = compute_perceptual_distance(result, image, mask)
                    rows.append((distance, *score_fill(result, image, mask), seconds))
                distance, psnr, _, detail, seconds = np.mean(rows, 0)
                yield {
                    "Holes": set_name,
                    "grow": grow,
                    "Fill": name,
                    "Distance": f"{distance:.3f}",
                    "PSNR, dB": f"{psnr:.1f}",
                    "Detail": f"{detail:.0%}",
                    "CPU seconds": f"{seconds:.2f}",
                }


def draw_thin_masks(size: Size) -> dict[str, torch.Tensor]:
    dust, wire = np.zeros((2, *size), np.float32)
    for x, y in np.random.default_rng(0).integers(size[::-1], size=(100, 2)).tolist():
        cv2.circle(dust, (x, y), 10, 1, -1)
    cv2.line(wire, (0, size.height * 3 // 8), (size.width, size.height * 3 // 4), 1, 8)
    return {"100 dust spots": torch.from_numpy(dust)[None], "A wire": torch.from_numpy(wire)[None]}


def benchmark_speed() -> Iterator[TableRow]:
    """Time the second listed hole at two sizes, and then dust and a wire, which PyPatchMatch would need cropped."""
    if not PAIRS_DIRECTORY:
        yield MISSING_PHOTOS
        return
    hole = read_listed_holes(Path(PAIRS_DIRECTORY))[1]
    cases = {"One hole, 1 MP": load_hole(hole)[1:], "One hole, 24 MP": load_hole(hole, LARGE_SIZE)[1:]}
    tasks = {
        (case, name): partial(fill, target, mask, DEFAULT_GROW)
        for case, (target, mask) in cases.items()
        for name, fill in FILLS.items()
    }
    large_image = load_hole(hole, LARGE_SIZE)[0]
    masks = {"The 1 MP hole": make_hole_mask(LARGE_SIZE, *hole[1:], 0.0173), **draw_thin_masks(LARGE_SIZE)}
    for case, mask in masks.items():
        tasks[f"{case}, 24 MP", "Aligned Fill"] = partial(fill_with_easel, large_image, mask, DEFAULT_GROW)
    for (case, name), task in tasks.items():
        run = benchmark_tasks({name: task}, 1 if name == "PyPatchMatch" and "24" in case else 3)[name]
        yield {"Case": case, "Fill": name, "Seconds": f"{run.seconds:.2f}", "CPU seconds": f"{run.cpu_seconds:.2f}"}
