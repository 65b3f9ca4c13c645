"""Adapter from `imaging`'s progress reports to ComfyUI's progress bar and Cancel button."""

from collections.abc import Callable
from functools import wraps

from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar
from comfy_api.latest import io

from ..imaging.core.progress import report_progress_to


def show_progress[**P](execute: Callable[P, io.NodeOutput]) -> Callable[P, io.NodeOutput]:
    @wraps(execute)
    def execute_with_progress(*args: P.args, **kwargs: P.kwargs) -> io.NodeOutput:
        with report_progress_to(create_progress_callback()):
            return execute(*args, **kwargs)

    return execute_with_progress


def create_progress_callback() -> Callable[[float], None]:
    """Return a callback that displays the completed fraction, in [0, 1], and raises if the user has canceled."""
    progress_bar = ProgressBar(1000)

    def update_progress(completed_fraction: float) -> None:
        throw_exception_if_processing_interrupted()
        progress_bar.update_absolute(round(1000 * completed_fraction))

    return update_progress
