"""Device selection for the command line. It must run first, because ComfyUI selects its device at import time."""

import os

import torch
from comfy.cli_args import args


def select_device() -> None:
    """Use a GPU if one is available; under torchrun, the GPU with index `LOCAL_RANK`."""
    args.cpu = not (torch.cuda.is_available() or torch.backends.mps.is_available())
    args.use_pytorch_cross_attention = True
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
