"""The interval between interrupt checks in each image-processing node."""

import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
from comfy.utils import ProgressBar

from ..harness.calls import call_node
from ..harness.reporting import TableRow
from .node_speed import IMAGE_WORKLOADS, Workload, run_clip_fill
from .synthetic_inputs import SyntheticInputs, generate_inputs


def measure_intervals(inputs: SyntheticInputs, workloads: list[Workload]) -> dict[str, str]:
    """Return "longest interval / total" in seconds, by node name. Each progress update is an interrupt check."""
    intervals = {}

    def call_timed(node: Any, **node_inputs: Any) -> Any:
        times = [time.perf_counter()]
        with patch.object(ProgressBar, "update_absolute", lambda *_: times.append(time.perf_counter())):
            outputs = call_node(node, **node_inputs)
        times.append(time.perf_counter())
        intervals[node.define_schema().display_name] = f"{np.diff(times).max():.2f} / {times[-1] - times[0]:.1f}"
        return outputs

    for workload in workloads:
        workload(inputs, call_timed)
    return intervals


def benchmark_cancellation() -> Iterator[TableRow]:
    """Measure the longest interval between two interrupt checks / the node's total time, in seconds."""
    measure_intervals(generate_inputs(0.1), IMAGE_WORKLOADS)  # warm-up, to exclude lazy imports
    columns = {
        "24 MP": measure_intervals(generate_inputs(24), IMAGE_WORKLOADS),
        "30 frames of 2 MP": measure_intervals(generate_inputs(2, frame_count=30), [*IMAGE_WORKLOADS, run_clip_fill]),
    }
    for node in columns["30 frames of 2 MP"]:
        yield {"Node": node, **{name: column.get(node, "") for name, column in columns.items()}}
