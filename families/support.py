"""Model capability checks, which run before any encoding or sampling."""

import torch
from comfy.model_patcher import ModelPatcher

from .family import UNKNOWN, detect_family, is_flow_map

WRAPPING_HINT = (
    "Wrap the model's own graph instead: give it Stitch Canvas's `crop` and put Crop Right after it, "
    "or put Paste Edit after it."
)


def get_wrapping_hint(network: torch.nn.Module) -> str:
    """Return the error message suffix for a `network` of unknown family, or an empty string for a known family."""
    return f" {WRAPPING_HINT}" if detect_family(network) is UNKNOWN else ""


def get_model_name(model: ModelPatcher) -> str:
    network = model.get_model_object("diffusion_model")
    return type(network).__name__ if (family := detect_family(network)) is UNKNOWN else family.name


def build_unsupported_error(model: ModelPatcher, reason: str) -> ValueError:
    return ValueError(f"This model ({get_model_name(model)}) {reason} {WRAPPING_HINT}")


def get_sigma_grid(model: ModelPatcher) -> list[float] | None:
    """Return the descending sigmas for which a step-distilled `model` has output heads, or None for other models."""
    return model.model.model_config.unet_config.get("pdd_sigmas")


def is_step_distilled(model: ModelPatcher) -> bool:
    """Return whether `model` predicts the mean velocity to the next sigma, instead of the instantaneous velocity."""
    return get_sigma_grid(model) is not None or is_flow_map(model.get_model_object("diffusion_model"))


def can_sample_batch(model: ModelPatcher) -> bool:
    """Detect MiniMax H3's architecture, the only one with a sigma grid, which packs one sample per forward pass."""
    return get_sigma_grid(model) is None


def check_image_model(model: ModelPatcher, batch_size: int = 1, remedy: str = "Pass one image at a time.") -> None:
    """Raise ValueError unless `model` can sample a batch of `batch_size` images. `remedy` ends the batch error."""
    if batch_size > 1 and not can_sample_batch(model):
        raise ValueError(
            f"This model ({get_model_name(model)}) takes one image at a time, and the batch size is {batch_size}. "
            f"{remedy}"
        )
    network = model.get_model_object("diffusion_model")
    if detect_family(network) is not UNKNOWN:
        return
    has_audio_stream = any(name.startswith("audio_") for name, _ in network.named_children())
    if has_audio_stream or model.get_model_object("latent_format").latent_dimensions < 2:
        raise build_unsupported_error(model, "generates audio or 3D data, which Easel cannot sample.")


def check_invertible(model: ModelPatcher, batch_size: int = 1) -> None:
    """Reject an unknown step-distilled `model`, since it may not read the next sigma from `sample_sigmas`."""
    check_image_model(model, batch_size)
    if is_step_distilled(model) and detect_family(model.get_model_object("diffusion_model")) is UNKNOWN:
        raise build_unsupported_error(model, "is step-distilled and unknown to Easel, so it cannot be inverted.")


def check_instantaneous_velocity(model: ModelPatcher, feature: str) -> None:
    """Reject a step-distilled `model` for a `feature` that evaluates it at arbitrary sigmas."""
    check_image_model(model)
    if is_step_distilled(model):
        raise build_unsupported_error(model, f"is step-distilled, and {feature} needs a prediction at any sigma.")
