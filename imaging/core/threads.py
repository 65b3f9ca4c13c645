"""Running independent OpenCV and NumPy work side by side. Both libraries release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from .progress import POLL_INTERVAL_SECONDS, check_cancellation, track_progress


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], progress_fraction: float = 0) -> list[R]:
    """Return `function` of each of `items`, in order, on as many threads as torch uses.

    Cancellation drops the items that have not started, and waits for the others.
    """
    if (thread_count := min(torch.get_num_threads(), len(items))) < 2:
        return [function(item) for item in track_progress(items, progress_fraction)]
    executor = ThreadPoolExecutor(thread_count)
    try:
        futures = [executor.submit(function, item) for item in items]
        for future in track_progress(futures, progress_fraction):
            while wait([future], POLL_INTERVAL_SECONDS).not_done:
                check_cancellation()
        return [future.result() for future in futures]
    finally:
        executor.shutdown(cancel_futures=True)
