"""Progress reporting and cancellation for nested loops, without a callback parameter on every function.

A node installs one callback with `report_progress_to`. The callback cancels the work by raising.
"""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

POLL_INTERVAL_SECONDS = 0.05


@dataclass
class ProgressState:
    """`position` is the completed fraction of the whole job, and `end` its value when the current step completes."""

    callback: Callable[[float], None]
    position: float = 0
    end: float = 1
    next_poll_time: float = 0

    def report_position(self) -> None:
        self.callback(self.position)
        self.next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS


CURRENT_STATE: ContextVar[ProgressState | None] = ContextVar("easel_progress", default=None)


@contextmanager
def report_progress_to(callback: Callable[[float], None]) -> Iterator[None]:
    """Call `callback` with a non-decreasing fraction from 0 to 1 while the block runs. Other threads do not report."""
    token = CURRENT_STATE.set(ProgressState(callback))
    try:
        check_cancellation()
        yield
        callback(1)
    finally:
        CURRENT_STATE.reset(token)


def check_cancellation() -> None:
    """Give the callback a chance to raise, at most once every `POLL_INTERVAL_SECONDS`."""
    if (state := CURRENT_STATE.get()) is not None and time.monotonic() >= state.next_poll_time:
        state.report_position()


def track_progress[T](items: Collection[T], fraction: float = 1) -> Iterator[T]:
    """Yield `items` as equal steps that together take `fraction` of what remains of the enclosing step."""
    state = CURRENT_STATE.get() or ProgressState(lambda _: None)
    start, outer_end = state.position, state.end
    try:
        for step, item in enumerate(items, 1):
            state.end = step_end = start + fraction * (outer_end - start) * step / len(items)
            yield item
            state.position = step_end
            state.report_position()
    finally:
        state.end = outer_end
