"""OpenCV, imported on first use so that the nodes load without it."""

import sys
from typing import TYPE_CHECKING


class LazyModule:
    """Imports OpenCV when one of its attributes is first read."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # tools that inspect every loaded module must not trigger the import
            raise AttributeError(name)
        try:
            import cv2
        except ImportError as error:
            raise ImportError(
                f"This node needs OpenCV, which did not load ({error}). Run "
                f'`"{sys.executable}" -m pip install opencv-python-headless` and restart ComfyUI.'
            ) from error
        setattr(self, name, found := getattr(cv2, name))  # cached, so that the next lookup skips this method
        return found


if TYPE_CHECKING:
    import cv2 as cv2
else:
    cv2 = LazyModule()
