"""Noise schedules: computing and validating a model's sigmas."""

import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import KSampler

from .family import UNKNOWN, detect_family
from .scheduler_nodes import SchedulerNode
from .support import build_unsupported_error, get_model_name, get_sigma_grid

TURBO = "turbo"  # the scheduler that selects a family's `turbo_sigmas`
SCHEDULER_NODE_DOWNSCALE_FACTOR = 16  # pixels per latent pixel, in every family that has a scheduler node
DEFAULT_LATENT_SHAPE = (64, 64)  # one megapixel
FULL_NOISE_FRACTION = 0.9999  # of the maximum sigma; allows for rounding
# Below this start sigma, the placeholder pixels under the mask leak into a flow model's result.
MIN_FLOW_START_SIGMA = 0.99
SIGMA_GRID_TOLERANCE = 0.01  # `simple` rounds to one of 1000 timesteps


def compute_sigmas(
    model: ModelPatcher,
    scheduler: str,
    steps: int,
    sampler: str = "euler",
    denoise: float = 1,
    latent: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the sigmas that KSampler would use, descending to 0, unless the family defines its own.

    `simple` selects the family's scheduler node for the size of `latent`, unless a node has overridden the model's
    shift. Without `latent`, the node is used only if the model has no schedule of its own.
    """
    if (fixed_sigmas := get_fixed_sigmas(model, scheduler)) is not None:
        if steps == count_fixed_steps(fixed_sigmas, denoise):
            return fixed_sigmas[-steps - 1 :]
        if scheduler == TURBO:
            raise ValueError(
                f"`scheduler` `{TURBO}` has {count_fixed_steps(fixed_sigmas, denoise)} fixed steps, and `steps` is "
                f"{steps}. Set `steps` to 0."
            )
    node = get_scheduler_node(model, scheduler)
    if node is None or (latent is None and not has_external_schedule(model)):
        check_builtin_schedule(model)
        return KSampler(model, steps, "cpu", sampler, scheduler, denoise).sigmas
    latent_shape = DEFAULT_LATENT_SHAPE if latent is None else latent.shape[-2:]
    height, width = (SCHEDULER_NODE_DOWNSCALE_FACTOR * length for length in latent_shape)
    return node.compute_sigmas(int(steps / denoise), width, height)[-steps - 1 :]


def get_fixed_sigmas(model: ModelPatcher, scheduler: str) -> torch.Tensor | None:
    """Return the whole schedule for which `model` is distilled, if `scheduler` selects one."""
    if scheduler == TURBO:
        if not (sigmas := detect_family(model.model.diffusion_model).turbo_sigmas):
            raise ValueError(
                f"`scheduler` is `{TURBO}`, the schedule of Qwen Image 2.1 Turbo, but the model is "
                f"{get_model_name(model)}. Set `scheduler` to `auto`."
            )
        return torch.tensor(sigmas)
    if scheduler == "simple" and (grid := get_sigma_grid(model)) is not None:
        return KSampler(model, len(grid) - 1, "cpu", "euler", scheduler).sigmas
    return None


def count_fixed_steps(fixed_sigmas: torch.Tensor, denoise: float) -> int:
    return max(1, round((len(fixed_sigmas) - 1) * denoise))


def subsample_sigmas(sigmas: torch.Tensor, step_count: int) -> torch.Tensor:
    """Return at most `step_count` evenly spaced steps of `sigmas`, with the same first and last sigma."""
    return sigmas[torch.linspace(0, len(sigmas) - 1, min(step_count + 1, len(sigmas))).round().long()]


def get_scheduler_node(model: ModelPatcher, scheduler: str) -> SchedulerNode | None:
    """Return the family's scheduler node if it replaces `scheduler`."""
    is_replaced = scheduler == "simple" and "model_sampling" not in model.object_patches
    return detect_family(model.model.diffusion_model).scheduler_node if is_replaced else None


def check_builtin_schedule(model: ModelPatcher) -> None:
    if has_external_schedule(model):
        raise build_external_schedule_error(model)


def build_external_schedule_error(model: ModelPatcher) -> ValueError:
    if (node := detect_family(model.model.diffusion_model).scheduler_node) is None:
        return build_unsupported_error(
            model, "does not carry its noise schedule, which its own scheduler node computes."
        )
    return ValueError(
        f"This model ({get_model_name(model)}) does not carry its noise schedule, which {node.name} computes. Set "
        "`scheduler` to `auto`, or give that node's sigmas to SamplerCustomAdvanced."
    )


def has_external_schedule(model: ModelPatcher) -> bool:
    """Detect an unshifted flow model whose schedule is, or may be, defined by a scheduler node, as Ideogram's is."""
    family = detect_family(model.model.diffusion_model)
    if (family is not UNKNOWN and family.scheduler_node is None) or "model_sampling" in model.object_patches:
        return False
    is_unshifted = is_flow_model(model) and abs(get_sigma_at_fraction(model, 0.5) - 0.5) < 1e-6
    return is_unshifted and get_sigma_grid(model) is None


def check_stock_sigmas(model: ModelPatcher, sigmas: torch.Tensor, denoise: float) -> None:
    """Reject a stock sampler's `sigmas` that a flow model cannot have been trained for."""
    if has_external_schedule(model):
        builtin = (KSampler(model, len(sigmas) - 1, "cpu", "euler", name, denoise) for name in KSampler.SCHEDULERS)
        if any(sampler.sigmas.equal(sigmas.cpu()) for sampler in builtin):
            raise build_external_schedule_error(model)
    is_unknown_flow = detect_family(model.model.diffusion_model) is UNKNOWN and is_flow_model(model)
    max_sigma = get_sigma_table(model)[-1]
    if is_unknown_flow and denoise >= 1 and MIN_FLOW_START_SIGMA <= sigmas[0] < FULL_NOISE_FRACTION * max_sigma:
        raise build_unsupported_error(model, f"must start from full noise, and the sampler starts at {sigmas[0]:.4f}.")
    check_sigma_grid(model, sigmas)


def check_sigma_grid(model: ModelPatcher, sigmas: torch.Tensor) -> None:
    """Raise ValueError unless each of `sigmas` matches a distinct entry of a step-distilled `model`'s sigma grid."""
    if (grid := get_sigma_grid(model)) is None:
        return
    distances, indices = (sigmas.cpu()[:, None] - torch.tensor(grid)).abs().min(1)
    if distances.max() > SIGMA_GRID_TOLERANCE or not indices.diff().all():
        raise ValueError(
            f"This model ({get_model_name(model)}) is distilled for a grid of {len(grid) - 1} steps, and these sigmas "
            f"are not on it. Use {len(grid) - 1} steps of `simple`, or set `steps` to 0 and `scheduler` to `auto`."
        )


def check_full_noise(model: ModelPatcher, sigmas: torch.Tensor, scheduler: str, remedy: str) -> None:
    """Reject `sigmas` that start below a flow model's maximum, where it treats the initial latent as signal."""
    if get_scheduler_node(model, scheduler) is not None:  # Ideogram's own schedule starts at 0.99988
        return
    if is_flow_model(model) and sigmas[0] < FULL_NOISE_FRACTION * get_sigma_table(model)[-1]:
        raise ValueError(
            f"`scheduler` `{scheduler}` starts this flow model at sigma {sigmas[0]:.4f}, below full noise. "
            f"Set {remedy}."
        )


def get_sigma_table(model: ModelPatcher) -> torch.Tensor:
    """Return the sigma of each timestep, ascending. A uniform stride in this table preserves a flow model's shift."""
    return model.get_model_object("model_sampling").sigmas.cpu()


def get_sigma_at_fraction(model: ModelPatcher, fraction: float) -> float:
    """Return the sigma at `fraction` of a full sampling run, where 0 is the start and 1 the end."""
    return float(model.get_model_object("model_sampling").percent_to_sigma(fraction))


def is_flow_model(model: ModelPatcher) -> bool:
    """Detect a flow model by its signal coefficient, which is 0 at sigma 1."""
    return bool(model.get_model_object("model_sampling").noise_scaling(torch.ones(()), torch.zeros(()), 1) == 0)
