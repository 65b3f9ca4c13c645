"""Time and memory of the image-processing nodes, with no model, as one input dimension grows at a time."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ..harness import stock_graph
from ..harness.calls import call_node
from ..harness.reporting import TableRow
from ..harness.timing import Measurement, benchmark_tasks, format_results, measure_task
from ..imaging.core.geometry import Size, scale_size
from ..imaging.core.resize import resize_tensor
from ..nodes.edit.editing import CompareReconstruction, PasteEdit
from ..nodes.edit.masks import MaskOrAlpha
from ..nodes.fill.aligned import AlignedFill
from ..nodes.fill.canvas import CropRight, StitchCanvas, StitchHint
from ..nodes.fill.video import ClipFill
from ..nodes.scene import MeasureExpansion, PlaceSubject, RestoreSubject
from ..nodes.shadow_transfer import PlaceOnPhoto, RestorePhoto
from ..nodes.tiles import MergeTiles, SplitTiles
from .synthetic_inputs import SyntheticInputs, build_enlarged_pair, draw_disk_mask, generate_inputs

type NodeCaller = Callable[..., Any]  # takes a node and its inputs, as `call_node` does
type Workload = Callable[[SyntheticInputs, NodeCaller], None]

MODEL_PIXEL_COUNT = 1e6
IMAGE_CENTER = np.array([[0.5, 0.5]])


def resize_to_model_resolution(batch: torch.Tensor) -> torch.Tensor:
    size = Size.from_image(batch)
    size = scale_size(size, min(1, (MODEL_PIXEL_COUNT / size.height / size.width) ** 0.5))
    return torch.stack([resize_tensor(image, size).clamp(0, 1) for image in batch])


def run_aligned_fill(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    call_timed(AlignedFill, target=inputs.images, mask=inputs.mask, reference=inputs.references)


def run_clip_fill(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    call_timed(ClipFill, frames=inputs.images, mask=inputs.mask)


def run_canvas_nodes(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    """Run Stitch Canvas, Stitch Hint and Crop Right. A video gets no reference, as with a video model."""
    reference = inputs.references if len(inputs.images) == 1 else None
    canvas, _, layout = call_timed(StitchCanvas, target=inputs.images, mask=inputs.mask, reference=reference)[:3]
    call_timed(StitchHint, hint=inputs.images, layout=layout)
    call_timed(CropRight, canvas=canvas[:: layout.view_count], layout=layout)


def run_paste_edit(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    result = resize_to_model_resolution(inputs.images)
    for image, mask in zip(result, inputs.mask, strict=True):
        image.lerp_(1 - image, resize_tensor(mask[..., None], Size.from_image(image)))
    call_timed(PasteEdit, original=inputs.images, result=result)


def run_inspection_nodes(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    call_timed(CompareReconstruction, original=inputs.images, result=inputs.images)
    call_timed(MaskOrAlpha, image=inputs.images, mask=inputs.mask, read_as="alpha")


def build_subject_inputs(inputs: SyntheticInputs) -> dict[str, torch.Tensor]:
    return {"image": inputs.images, "subject_mask": draw_disk_mask(Size.from_image(inputs.images), IMAGE_CENTER, 0.35)}


def run_subject_nodes(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    canvas, _, placement = call_timed(PlaceSubject, **build_subject_inputs(inputs), width=1024, height=1024)
    subject_mask = call_timed(RestoreSubject, image=canvas, placement=placement)[1]
    call_timed(MeasureExpansion, subject_mask=subject_mask, result_mask=subject_mask)


def run_shadow_transfer_nodes(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    crop, mask, placement = call_timed(
        PlaceOnPhoto, **build_subject_inputs(inputs), background=inputs.references, panel_size=1024
    )
    shadow = mask * draw_disk_mask(Size.from_image(crop), IMAGE_CENTER + 0.1, 0.2)
    call_timed(RestorePhoto, image=crop * (1 - 0.4 * shadow[..., None]), staging=placement)


def run_tile_nodes(inputs: SyntheticInputs, call_timed: NodeCaller) -> None:
    tiles, _, tiling = call_timed(SplitTiles, image=inputs.images, panel_size=1024)[:3]
    call_timed(MergeTiles, tiles=tiles, tiling=[tiling])


FILL_WORKLOADS: list[Workload] = [run_aligned_fill, run_canvas_nodes]
IMAGE_WORKLOADS: list[Workload] = [
    *FILL_WORKLOADS,
    run_paste_edit,
    run_inspection_nodes,
    run_subject_nodes,
    run_shadow_transfer_nodes,
    run_tile_nodes,
]


def measure_node_costs(inputs: SyntheticInputs, workloads: list[Workload]) -> dict[str, str]:
    """Return "CPU seconds / seconds / added GB" for each node that `workloads` call, by display name."""
    costs = {}

    def call_timed(node: Any, **node_inputs: Any) -> Any:
        measurement = measure_task(partial(call_node, node, **node_inputs))
        cost = f"{measurement.cpu_seconds:.2f} / {measurement.seconds:.2f} / {measurement.added_bytes / 1e9:.2f}"
        costs[node.define_schema().display_name] = cost
        return measurement.result

    for workload in workloads:
        workload(inputs, call_timed)
    costs["(the pictures, copied once)"] = f"{measure_task(inputs.images.clone).cpu_seconds:.2f}"
    return costs


def tabulate_node_costs(
    cases: Mapping[str, tuple[Callable[[], SyntheticInputs], list[Workload]]],
) -> Iterator[TableRow]:
    measure_node_costs(generate_inputs(0.1), IMAGE_WORKLOADS)  # warm-up, to exclude lazy imports
    columns = {name: measure_node_costs(make_inputs(), workloads) for name, (make_inputs, workloads) in cases.items()}
    for node in next(iter(columns.values())):
        yield {"Node": node, **{name: column.get(node, "") for name, column in columns.items()}}


def benchmark_image_scaling() -> Iterator[TableRow]:
    """Measure CPU seconds / seconds / peak added GB, outputs included. One hole and one reference unless stated."""
    size_cases = {
        f"{megapixels} MP": (partial(generate_inputs, megapixels), IMAGE_WORKLOADS) for megapixels in (0.3, 24, 100)
    }
    count_cases = {
        "24 MP, 20 holes": (partial(generate_inputs, 24, hole_count=20), [*FILL_WORKLOADS, run_paste_edit]),
        "24 MP, 8 references": (partial(generate_inputs, 24, reference_count=8), FILL_WORKLOADS),
    }
    return tabulate_node_costs(size_cases | count_cases)


def benchmark_video_scaling() -> Iterator[TableRow]:
    """Measure CPU seconds / seconds / peak added GB, outputs included, on frames of 0.3 MP."""
    workloads = [run_clip_fill, *FILL_WORKLOADS, run_paste_edit, run_inspection_nodes]
    return tabulate_node_costs(
        {
            f"{frame_count} frames": (partial(generate_inputs, 0.3, frame_count=frame_count), workloads)
            for frame_count in (60, 600)
        }
    )


def measure_canvas_round_trip(size: Size, hole_size: Size, rounds: int) -> dict[str, Measurement]:
    image, mask, reference = build_enlarged_pair(size, hole_size)

    def stitch_canvas(**widgets: Any) -> Any:
        return call_node(StitchCanvas, target=image, mask=mask, reference=reference, **widgets)[:3]

    def run_easel_graph(**widgets: Any) -> Any:
        canvas, _, layout = stitch_canvas(**widgets)
        return call_node(CropRight, canvas=canvas, layout=layout)[0]

    def run_stock_graph(target: Any) -> Any:
        return stock_graph.composite_canvas(image, *stock_graph.build_canvas(image, mask, reference, target), target)

    full_image_target, zoomed_target = (stitch_canvas(zoom=zoom)[2].targets[0] for zoom in (False, True))
    tasks = {
        "stock, crops typed in": lambda: run_stock_graph(zoomed_target),
        "Easel, the reference's region given": lambda: run_easel_graph(reference_region=mask),
        "Easel, matching the reference": run_easel_graph,
        "stock, scaling the whole photo": lambda: run_stock_graph(full_image_target),
    }
    if size.height * size.width > 1e8:
        del tasks["stock, scaling the whole photo"]  # it needs 24 GB
    return benchmark_tasks(tasks, rounds)


def benchmark_canvas() -> Iterator[TableRow]:
    """Time the round trip to a canvas of 512 px panels with no model, as the fastest of several rounds."""
    for size, hole_size, rounds in (
        (Size(1000, 1500), Size(150, 200), 7),
        (Size(4000, 6000), Size(300, 400), 5),
        (Size(4000, 6000), Size(1200, 1600), 5),
        (Size(12648, 18972), Size(950, 1265), 2),
    ):
        yield from format_results(
            f"{size.height * size.width / 1e6:.3g} MP, hole {hole_size}",
            measure_canvas_round_trip(size, hole_size, rounds),
        )


def benchmark_subject_compositing() -> Iterator[TableRow]:
    """Place a circular cutout on a 1024 px canvas at scale 0.6, and restore it at full resolution."""
    for side_length in (1000, 3000, 9000):
        axis = torch.linspace(-1, 1, side_length)
        image = torch.rand(1, side_length, side_length, 4)
        image[..., 3] = torch.hypot(axis, axis[:, None]) < 1
        place_measurement = measure_task(partial(call_node, PlaceSubject, image=image, width=1024, height=1024))
        restore_measurement = measure_task(
            partial(call_node, RestoreSubject, image=place_measurement.result[0], placement=place_measurement.result[2])
        )
        yield {
            "Subject, MP": f"{side_length**2 / 1e6:.0f}",
            "Result, MP": f"{restore_measurement.result[1].numel() / 1e6:.0f}",
            "Place, s": f"{place_measurement.seconds:.2f}",
            "Restore, s": f"{restore_measurement.seconds:.2f}",
            "Peak GB": f"{restore_measurement.peak_bytes / 1e9:.1f}",
        }
