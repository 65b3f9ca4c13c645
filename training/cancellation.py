"""Cancellation for work that runs outside a node's thread or before its `execute`."""

from contextlib import AbstractContextManager

from comfy.model_management import InterruptProcessingException, processing_interrupted

from ..imaging.core.progress import report_progress_to


def poll_interrupt_flag() -> AbstractContextManager[None]:
    """Make `check_cancellation` raise on Cancel. The flag stays set, so that other threads and ComfyUI see it too."""

    def raise_if_interrupted(_: float) -> None:
        if processing_interrupted():
            raise InterruptProcessingException

    return report_progress_to(raise_if_interrupted)
