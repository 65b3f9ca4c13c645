"""Train the miniature from fixed seeds: `make miniature`. Completed stages are cached in .build/miniature."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from safetensors.torch import save_file

from ....embeddings.files import save_tokens
from ..examples import make_canvas_example, make_single_example
from ..networks import UNET_CONFIG, build_autoencoder
from ..scenes import FIRST_HELD_OUT_SEED
from .autoencoder import train_autoencoder
from .controlnet import train_controlnet
from .denoiser import train_denoiser
from .latent_dataset import encode_examples
from .multi_view import encode_scenes, quantize_weight_delta, train_multi_view
from .text import TextEncoder
from .transformer import build_causal_transformer, build_transformer, encode_views, train_transformer
from .turntable import train_turntable

WEIGHTS_DIRECTORY = Path(__file__).resolve().parents[1] / "weights"
STAGE_CACHE_DIRECTORY = Path(__file__).resolve().parents[3] / ".build" / "miniature"
DENOISER_STEPS = 8_000
MULTI_VIEW_STEPS = 2_000
TRANSFORMER_STAGES = {
    "transformer": (build_transformer, 4_500),
    "causal-transformer": (build_causal_transformer, 2_500),
}


def run_cached_stage[Result](name: str, run_stage: Callable[[], Result]) -> Result:
    path = STAGE_CACHE_DIRECTORY / f"{name}.pt"
    if not path.exists():
        print(f"Stage: {name}", flush=True)
        STAGE_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        torch.save(run_stage(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path, weights_only=True)


def save_float16(name: str, tensors: dict[str, torch.Tensor]) -> None:
    save_file(
        {key: value.half().contiguous() for key, value in tensors.items()}, WEIGHTS_DIRECTORY / f"{name}.safetensors"
    )


def run_transformer_stage(
    autoencoder: AutoencoderKL, build_network: Callable[[], torch.nn.Module], steps: int
) -> dict[str, torch.Tensor]:
    views, validation_set = (
        encode_views(autoencoder, seeds)
        for seeds in (range(6_000), range(2 * FIRST_HELD_OUT_SEED, 2 * FIRST_HELD_OUT_SEED + 64))
    )
    return train_transformer(build_network(), views, validation_set, steps)


def main() -> None:
    autoencoder, unet, text_encoder = build_autoencoder(), UNetModel(**UNET_CONFIG), TextEncoder()
    autoencoder.load_state_dict(run_cached_stage("autoencoder", lambda: train_autoencoder().state_dict()))
    canvases = run_cached_stage("canvases", lambda: encode_examples(autoencoder, make_canvas_example, 24_000))
    singles = run_cached_stage("singles", lambda: encode_examples(autoencoder, make_single_example, 12_000))
    # The validation seeds are disjoint from those of tests and evaluations, so that monitoring cannot overfit to them.
    validation_set = encode_examples(autoencoder, lambda seed: make_canvas_example(2 * FIRST_HELD_OUT_SEED + seed), 64)
    states = run_cached_stage(
        "denoiser",
        lambda: [network.state_dict() for network in train_denoiser(canvases, singles, validation_set, DENOISER_STEPS)],
    )
    for network, state in zip((unet, text_encoder), states, strict=True):
        network.load_state_dict(state)

    save_float16("vae", autoencoder.state_dict())
    save_float16("unet", unet.state_dict())
    save_float16("clip", {**text_encoder.clip.state_dict(), "word_rows": text_encoder.word_rows.detach()})
    save_tokens({"clip_h": text_encoder.task_rows.detach()}, WEIGHTS_DIRECTORY / "miniature-refill.safetensors")
    save_float16(
        "controlnet", run_cached_stage("controlnet", lambda: train_controlnet(autoencoder, unet, text_encoder))
    )

    scenes = run_cached_stage("scenes", lambda: encode_scenes(autoencoder, 2_400))
    fine_tuned, view_embeddings = run_cached_stage(
        "multi-view", lambda: train_multi_view(unet, text_encoder, scenes, MULTI_VIEW_STEPS)
    )
    save_file(quantize_weight_delta(unet.state_dict(), fine_tuned), WEIGHTS_DIRECTORY / "unet-multi-view.safetensors")
    tokens = {"clip_h": text_encoder.task_rows.detach(), "clip_h.views": view_embeddings}
    save_tokens(tokens, WEIGHTS_DIRECTORY / "miniature-multi-view.safetensors")
    train_turntable(STAGE_CACHE_DIRECTORY.with_name("turntable"))
    for name, stage in TRANSFORMER_STAGES.items():
        save_float16(name, run_cached_stage(name, partial(run_transformer_stage, autoencoder, *stage)))


if __name__ == "__main__":
    main()
