"""Execution of a solver under ComfyUI's guider, which loads the models and prepares prompts, hooks and ControlNets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import CFGGuider, Sampler

from ...families.compatibility import check_prompts
from ...families.conditioning import Conditioning, Options
from ..seeded import ProgressCallback
from .previews import PreviewRenderer, create_progress_callback
from .velocity_model import VelocityModel, compute_chunk_size

SolverFunction = Callable[[VelocityModel], torch.Tensor]


@dataclass
class SolverSampler(Sampler):
    """Runs `solve` as a sampler. It stores `result` instead of returning it, because ComfyUI would rescale it."""

    solve: SolverFunction
    result: torch.Tensor = field(init=False)

    def sample(
        self,
        guider: CFGGuider,
        _: object,
        extra_args: Options,
        callback: ProgressCallback | None,
        noise: object,
        *__: object,
    ) -> object:
        self.result = self.solve(VelocityModel(guider, extra_args, callback, preview_frame_count=1))
        return noise


def run_solver(
    model: ModelPatcher,
    prompts: Mapping[str, Conditioning],
    cfg: float,
    latent: torch.Tensor,
    sigmas: list[float],
    solve: SolverFunction,
    disable_progress: bool = False,
    preview: PreviewRenderer | None = None,
) -> torch.Tensor:
    """Return the result of `solve`, which works in `model`'s latent space on tensors of `latent`'s shape."""
    check_prompts(model, [entry for conditioning in prompts.values() for entry in conditioning])
    guider = CFGGuider(model)
    guider.inner_set_conds(prompts)
    guider.set_cfg(cfg)
    chunk = latent[: compute_chunk_size(latent)]  # ComfyUI reserves memory for this shape
    callback = None if disable_progress else create_progress_callback(preview, model, len(sigmas) - 1)
    sampler = SolverSampler(solve)
    guider.sample(chunk, chunk, sampler, torch.tensor(sigmas[::-1]), callback=callback, seed=0)
    return sampler.result
