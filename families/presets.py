"""Resolution of automatic sampler widget values. Each resolves independently, and explicit values are unchanged."""

from dataclasses import dataclass, replace

from comfy.model_patcher import ModelPatcher

from .conditioning import Conditioning
from .family import QWEN, UNKNOWN, SamplerPreset, detect_family, get_network_preset, is_guidance_distilled
from .schedule import count_fixed_steps, get_fixed_sigmas
from .token_layout import get_reference_method

AUTO, AUTO_STEPS, AUTO_CFG = "auto", 0, -1.0
QWEN_2511_STEPS = 40


@dataclass(frozen=True)
class SamplerSettings:
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str
    denoise: float


def get_preset(model: ModelPatcher, positive: Conditioning) -> SamplerPreset:
    """Return `model`'s preset. Only the reference method distinguishes Qwen-Image-Edit 2511 from 2509."""
    network = model.get_model_object("diffusion_model")
    preset = get_network_preset(network)
    if detect_family(network) is QWEN:
        methods = [extras.get("reference_latents_method") for _, extras in positive]
        if "index_timestep_zero" in (get_reference_method(network, {}), *methods):
            return preset._replace(steps=QWEN_2511_STEPS)
    return preset


def is_auto_cfg(cfg: float) -> bool:
    if cfg < 0 and cfg != AUTO_CFG:
        raise ValueError(f"`cfg` is {cfg:g}. Set it to 0 or more, or to {AUTO_CFG:g} for the model's automatic value.")
    return cfg == AUTO_CFG


def get_general_preset(model: ModelPatcher, default: SamplerPreset) -> SamplerPreset:
    """Return the preset for a job other than a fill: the family's if it applies to all jobs, otherwise `default`."""
    network = model.get_model_object("diffusion_model")
    if detect_family(network).has_general_preset:
        return get_network_preset(network)
    return default._replace(cfg=resolve_cfg(model, AUTO_CFG, default.cfg))


def resolve_settings(model: ModelPatcher, preset: SamplerPreset, settings: SamplerSettings) -> SamplerSettings:
    scheduler = preset.scheduler if settings.scheduler == AUTO else settings.scheduler
    fixed_sigmas = get_fixed_sigmas(model, scheduler)
    auto_steps = preset.steps if fixed_sigmas is None else count_fixed_steps(fixed_sigmas, settings.denoise)
    return replace(
        settings,
        steps=auto_steps if settings.steps == AUTO_STEPS else settings.steps,
        cfg=preset.cfg if is_auto_cfg(settings.cfg) else settings.cfg,
        sampler_name=preset.sampler_name if settings.sampler_name == AUTO else settings.sampler_name,
        scheduler=scheduler,
    )


def resolve_cfg(model: ModelPatcher, cfg: float, guided_cfg: float) -> float:
    """Resolve an automatic `cfg`: the family's general value, else 1 if CFG may be distilled, else `guided_cfg`."""
    if not is_auto_cfg(cfg):
        return cfg
    network = model.get_model_object("diffusion_model")
    if detect_family(network).has_general_preset:
        return get_network_preset(network).cfg
    # An int, since the names of saved training checkpoints are digests of its repr.
    return 1 if is_guidance_distilled(network) or detect_family(network) is UNKNOWN else guided_cfg
