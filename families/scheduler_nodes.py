"""The scheduler nodes that define a family's sigmas from the image size. Importing one imports all of ComfyUI's."""

from collections.abc import Callable
from typing import NamedTuple

import torch

IDEOGRAM_SCHEDULE = {"mu": 1.25, "std": 2.25, "alpha": 0.25}  # of ComfyUI's Ideogram 4.6 templates


class SchedulerNode(NamedTuple):
    name: str
    compute_sigmas: Callable[[int, int, int], torch.Tensor]  # (steps, width, height), in pixels


def compute_flux2_sigmas(steps: int, width: int, height: int) -> torch.Tensor:
    from comfy_extras.nodes_flux import Flux2Scheduler

    return Flux2Scheduler.execute(steps, width, height)[0]


def compute_ideogram_sigmas(steps: int, width: int, height: int) -> torch.Tensor:
    from comfy_extras.nodes_ideogram4 import Ideogram4Scheduler

    return Ideogram4Scheduler.execute(steps, width, height, **IDEOGRAM_SCHEDULE)[0]


FLUX2_SCHEDULER = SchedulerNode("Flux2Scheduler", compute_flux2_sigmas)
IDEOGRAM_SCHEDULER = SchedulerNode("Ideogram4Scheduler", compute_ideogram_sigmas)
