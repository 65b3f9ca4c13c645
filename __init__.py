"""Easel's ComfyUI entry point: inpainting, outpainting and editing that preserve the source pixels."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes import Easel

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> "Easel":
    from .nodes import Easel
    from .nodes.samples import install_samples

    install_samples()
    return Easel()
