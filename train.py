"""Train LeftRefill's tokens without the UI. Run it with ComfyUI's Python, or under torchrun: see docs/training.md."""

import os
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    package_directory = Path(__file__).absolute().parent
    comfyui_directory = Path(os.environ.get("COMFYUI_DIR") or package_directory.parents[1])
    if not (comfyui_directory / "comfy").is_dir():
        sys.exit(f"There is no ComfyUI in {comfyui_directory}. Run this from custom_nodes, or set COMFYUI_DIR.")
    sys.path[0] = str(comfyui_directory)  # replaces `package_directory`, whose `nodes` would shadow ComfyUI's
    sys.modules["easel"] = types.ModuleType("easel")
    sys.modules["easel"].__path__ = [str(package_directory)]

    from easel.training.leftrefill.devices import select_device

    select_device()

    from easel.training.leftrefill.command import main

    main()
