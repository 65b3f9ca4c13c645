"""Wall time, CPU time and peak memory of tasks."""

import gc
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from .reporting import TableRow

Task = Callable[[], Any]


@dataclass(frozen=True)
class Measurement:
    result: Any
    seconds: float
    peak_bytes: int
    cpu_seconds: float
    added_bytes: int  # peak increase in resident set size


def measure_task(task: Task, monitored_process: psutil.Process | None = None) -> Measurement:
    """Run `task` once and measure it.

    `peak_bytes` includes the model: it is the peak CUDA allocation if there is a GPU, and otherwise the peak resident
    set size (RSS) of `monitored_process`, which defaults to this process.
    """
    gc.collect()
    process, finished = monitored_process or psutil.Process(), threading.Event()
    rss_samples = [process.memory_info().rss]

    polling_cpu_seconds = 0.0

    def poll_rss() -> None:
        nonlocal polling_cpu_seconds
        while not finished.wait(0.02):
            rss_samples.append(process.memory_info().rss)
            polling_cpu_seconds = time.thread_time()

    if has_cuda := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    start_time, cpu_start_time = time.perf_counter(), time.process_time()
    threading.Thread(target=poll_rss, daemon=True).start()
    try:
        result = task()
        if has_cuda:
            torch.cuda.synchronize()
        seconds, cpu_seconds = (
            time.perf_counter() - start_time,
            time.process_time() - cpu_start_time - polling_cpu_seconds,
        )
    finally:
        finished.set()
    peak_rss = max(*rss_samples, process.memory_info().rss)
    peak_bytes = torch.cuda.max_memory_allocated() if has_cuda else peak_rss
    return Measurement(result, seconds, peak_bytes, cpu_seconds, peak_rss - rss_samples[0])


def benchmark_tasks(tasks: Mapping[str, Task], rounds: int = 1) -> dict[str, Measurement]:
    """Return each task's fastest of `rounds` runs. Tasks are interleaved, so that load spikes affect all equally."""

    def discard_result(task: Task) -> Task:
        return lambda: task() is None

    round_results = [{name: measure_task(discard_result(task)) for name, task in tasks.items()} for _ in range(rounds)]
    return {
        name: min((round_result[name] for round_result in round_results), key=lambda measurement: measurement.seconds)
        for name in tasks
    }


def format_results(case_name: str, measurements: dict[str, Measurement]) -> Iterator[TableRow]:
    """Yield a row per measurement, with its speedup over the first."""
    baseline_seconds = next(iter(measurements.values())).seconds
    for name, measurement in measurements.items():
        yield {
            "Case": case_name,
            "Graph": name,
            "Seconds": f"{measurement.seconds:.{3 if measurement.seconds < 10 else 1}f}",
            "CPU seconds": f"{measurement.cpu_seconds:.2f}",
            "Speed": f"{baseline_seconds / measurement.seconds:.2f}x",
            "Peak GB": f"{measurement.peak_bytes / 1e9:.2f}",
        }


def measure_peak_tensor_bytes(task: Task) -> int:
    """Return the peak total size of the tensors that `task` allocates, from the torch profiler's memory events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        task()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


def measure_cpu_time[T](task: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `task` and its CPU time in seconds."""
    start_time = time.process_time()
    return task(), time.process_time() - start_time
