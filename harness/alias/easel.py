"""Makes the checkout importable as `easel`, next to a real ComfyUI.

The checkout itself must stay off `sys.path`, because ComfyUI has a `nodes` of its own.
"""

import os
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
COMFYUI_DIR = Path(os.environ.get("COMFYUI_DIR") or ROOT / ".build" / "ComfyUI").resolve()

__path__ = [str(ROOT)]

if not (COMFYUI_DIR / "comfy").is_dir():
    raise ImportError(f"There is no ComfyUI in {COMFYUI_DIR}. Run `make setup`, or set COMFYUI_DIR to a checkout.")
sys.path.insert(0, str(COMFYUI_DIR))

# As ComfyUI's main.py does: once its nodes are imported, `utils` would name comfy/utils.py.
import utils.install_util  # noqa: E402, F401
from comfy.cli_args import args  # noqa: E402

args.cpu = not torch.cuda.is_available()
args.use_pytorch_cross_attention = True
