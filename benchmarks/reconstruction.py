"""Inversion and reconstruction of image crops on `google/ddpm-cifar10-32`, from the inverted latent alone."""

from collections.abc import Iterator
from typing import Any

import torch

from ..harness import cifar
from ..harness.editing import reconstruct_latent, run_inversion
from ..harness.images import save_contact_sheet
from ..harness.metrics import format_mean_with_interval
from ..harness.reporting import TableRow

CROP_COUNT, SEED_COUNT = 32, 3
INVERSION_SETTINGS: dict[str, dict[str, Any]] = {
    "FreeInv, 50 steps": {"solver": "ddim", "transform": "rotate", "steps": 50},
    "DDIM, 50 steps": {"solver": "ddim", "transform": "none", "steps": 50},
    "Easel, 50 steps": {"steps": 50},
    "Easel, 20 steps": {"steps": 20},
}
DEFAULT_STEP_SETTINGS: dict[str, dict[str, Any]] = {
    "DDIM inversion": {"solver": "ddim"},
    "DDIM with FreeInv's rotations": {"solver": "ddim", "transform": "rotate"},
    "Look-ahead, the default": {},
}


def evaluate_ddim_parity() -> Iterator[TableRow]:
    """Measure the maximum difference from diffusers' DDIMInverseScheduler and DDIMScheduler: two crops, 50 steps."""
    images, model = cifar.sample_image_crops(2), cifar.load_cifar_model()
    settings = INVERSION_SETTINGS["DDIM, 50 steps"]
    expected_noise, expected_images = cifar.run_diffusers_round_trip(images, settings["steps"])
    job = {"model": model, "latent": {"samples": images}, "source": cifar.EMPTY_CONDITIONING}
    inversion = run_inversion(job, strength=1.0, **settings)
    inverted = inversion.trajectory[-1] / (1 + inversion.sigmas[-1] ** 2) ** 0.5
    reconstruction = reconstruct_latent(model, images, cifar.EMPTY_CONDITIONING, **settings)
    yield {
        "Inverted latent": f"{(inverted - expected_noise).abs().max():.1e}",
        "Reconstruction": f"{(reconstruction - expected_images).abs().max():.1e}",
    }


def compare_reconstructions(
    prediction_type: str,
    configurations: dict[str, dict[str, Any]] = INVERSION_SETTINGS,
    crop_count: int = CROP_COUNT,
    seed_count: int = SEED_COUNT,
) -> Iterator[TableRow]:
    """Yield a row per configuration. One without random rotations is deterministic, so it runs for one seed only."""
    images, model, baseline_name = (
        cifar.sample_image_crops(crop_count),
        cifar.load_cifar_model(prediction_type),
        next(iter(configurations)),
    )
    scores, reconstructions = {}, {"Original": images}
    for name, settings in configurations.items():
        seeds = range(seed_count if "rotate" in settings.values() else 1)
        results = torch.stack(
            [reconstruct_latent(model, images, cifar.EMPTY_CONDITIONING, seed=seed, **settings) for seed in seeds]
        )
        errors = ((results.clamp(-1, 1) - images) / 2).square().mean((2, 3, 4))
        scores[name], reconstructions[name] = -10 * errors.log10().mean(0), results[0]
        yield {
            "Run": name,
            "dB": format_mean_with_interval(scores[name]),
            f"Lead over {baseline_name}": format_mean_with_interval(scores[name] - scores[baseline_name]),
            "dB of the pooled error": f"{-10 * errors.mean().log10():.2f}",
            "Worst crop": f"{scores[name].min():.1f}",
        }
    columns = {name: list(batch[:4].movedim(1, -1) / 2 + 0.5) for name, batch in reconstructions.items()}
    save_contact_sheet(
        f"reconstruction-{prediction_type}-{crop_count}",
        columns,
        f"The first four crops, on {cifar.CIFAR_MODEL_ID}. Not Stable Diffusion.",
    )


def evaluate_reconstruction() -> Iterator[TableRow]:
    """Measure PSNR over 32 crops and 3 seeds, with the network's native epsilon prediction."""
    return compare_reconstructions("eps")


def evaluate_reconstruction_default_steps() -> Iterator[TableRow]:
    """Measure the PSNR gains of rotations and of look-ahead at the default 16 steps, over 8 crops and one seed."""
    return compare_reconstructions("eps", DEFAULT_STEP_SETTINGS, crop_count=8, seed_count=1)


def evaluate_reconstruction_v_prediction() -> Iterator[TableRow]:
    """Repeat `round_trip` with the network reparameterized as v-prediction."""
    return compare_reconstructions("v")


def evaluate_reconstruction_flow() -> Iterator[TableRow]:
    """Repeat `round_trip` with the network reparameterized as a flow model on SD3's schedule."""
    return compare_reconstructions("flow")
