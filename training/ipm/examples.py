"""Encoded and inverted training examples for IPM, cached on disk so that memory use is independent of their count."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ...families.conditioning import Conditioning, Latent, encode_text
from ...families.inpainting import InpaintingInputs, encode_images
from ...families.schedule import get_sigma_table
from ...imaging.core.batches import split_range
from ...imaging.core.conversion import to_array
from ...imaging.core.geometry import Box, Size
from ...imaging.core.masks import find_bounding_box
from ...imaging.core.placement import Placement, pad_to_panel, sample_crop
from ...imaging.core.progress import check_cancellation
from ...samplers.freeinv.runner import run_solver
from ...samplers.freeinv.solver import SolverOptions, invert_latent
from ...samplers.ipm.composition import apply_low_pass, dilate_subject_mask, extrapolate_latent
from ...samplers.ipm.outpainting import Outpainting
from ...storage import FileFormat, get_tensor_group
from ..images import TrainingImage

EXAMPLE_FORMAT = FileFormat("example", "easel_example_version", 1)
INVERSION_STEPS = 6
AUGMENTATION_SCALE_RANGE = (0.55, 0.9)  # side of the crop, as a fraction of the canvas side
ENCODING_CHUNK_SIZE = 32  # so that the text encoder, the VAE and the model do not evict each other for every image
TENSOR_GROUPS = ("conditioning", "latent", "extras")


@dataclass(frozen=True, eq=False)
class PolicyExample:
    scene: Outpainting
    target: torch.Tensor  # [1, C, H, W]: the image's latent, inverted to the start sigma and low-pass filtered
    background: torch.Tensor  # [1, C, H, W]: the image's latent, extrapolated under the subject


@dataclass(frozen=True, eq=False)
class ExampleCache:
    """The examples in `directory`, for canvases of `size` pixels a side and inversion up to `sigma`."""

    model: ModelPatcher
    clip: CLIP
    vae: VAE
    size: int
    sigma: float
    directory: Path
    negative: Conditioning

    def get_path(self, example_id: str) -> Path:
        return self.directory / f"{example_id}.safetensors"

    def prepare_examples(self, images: dict[str, TrainingImage]) -> list[str]:
        """Cache two examples for each of `images`, which are keyed by digest, and return all their ids.

        One keeps the framing. The other is scaled down and translated, the case in which subjects grow most.
        """
        specs = [
            (digest + "-moved" * augment, digest, augment) for digest in sorted(images) for augment in (False, True)
        ]
        missing = [spec for spec in specs if not self.get_path(spec[0]).exists()]
        progress = comfy.utils.ProgressBar(len(missing))
        progress.update(0)
        for indices in split_range(range(len(missing)), ENCODING_CHUNK_SIZE):
            example_ids, digests, augment_flags = zip(*(missing[index] for index in indices), strict=True)
            prompts = [encode_text(self.clip, images[digest].caption)[:1] for digest in digests]
            crops = (
                crop_square_around_subject(images[digest], self.size, augment, random.Random(digest))
                for digest, augment in zip(digests, augment_flags, strict=True)
            )
            encoded = [self.encode_example(prompt, *crop) for prompt, crop in zip(prompts, crops, strict=True)]
            for example_id, (scene, clean_latent) in zip(example_ids, encoded, strict=True):
                self.save_example(example_id, scene, clean_latent)
                progress.update(1)
        return [example_id for example_id, _, _ in specs]

    def encode_example(
        self, prompt: Conditioning, canvas: torch.Tensor, subject_mask: torch.Tensor
    ) -> tuple[Outpainting, torch.Tensor]:
        """Return (the outpainting inputs, the clean latent of `canvas` in the model's space)."""
        scene = Outpainting.from_canvas(self.model, self.vae, (prompt, self.negative), canvas, 1 - subject_mask)
        return scene, scene.to_model_space(encode_images(self.vae, canvas))

    def save_example(self, example_id: str, scene: Outpainting, clean_latent: torch.Tensor) -> None:
        positive = scene.prompts[0]
        groups = scene.inpainting.conditioning, scene.inpainting.latent, positive[0][1]
        tensors = {
            f"{name}.{key}": value
            for name, group in zip(TENSOR_GROUPS, groups, strict=True)
            for key, value in group.items()
            if isinstance(value, torch.Tensor)
        }
        # Extrapolate under the subject, or the low-pass filter would bleed its color into the background.
        target, background = (
            extrapolate_latent(latent, 1 - dilate_subject_mask(scene.subject_alpha, 0))
            for latent in (self.invert_latent(scene, clean_latent), clean_latent)
        )
        supervision = {"target": apply_low_pass(target), "ground": background}
        EXAMPLE_FORMAT.write(
            self.get_path(example_id), tensors | supervision | {"prompt": positive[0][0], "cover": scene.subject_alpha}
        )

    def invert_latent(self, scene: Outpainting, clean_latent: torch.Tensor) -> torch.Tensor:
        """Invert `clean_latent` to `sigma`, and undo the noise scaling, since a sampler rescales its input latent."""
        sampling, shape = self.model.get_model_object("model_sampling"), scene.inpainting.latent["samples"].shape
        sigmas = [0.0, *get_ascending_sigmas(self.model, self.sigma, INVERSION_STEPS).tolist()]
        start, options = clean_latent.view(shape), SolverOptions("lookahead", "none", seed=0)
        prompts = {"positive": scene.inpainting_prompts[0]}
        inverted = run_solver(
            self.model,
            prompts,
            1.0,
            start,
            sigmas,
            lambda velocity_model: invert_latent(velocity_model, options, start, sigmas),
            disable_progress=True,
        )
        return sampling.inverse_noise_scaling(torch.tensor(self.sigma), inverted).view(clean_latent.shape)

    def load_example(self, example_id: str) -> PolicyExample:
        tensors, _ = EXAMPLE_FORMAT.read(self.get_path(example_id), f"Delete it from {self.directory}.")
        conditioning, latent, extras = (get_tensor_group(tensors, name) for name in TENSOR_GROUPS)
        prompts = [(tensors["prompt"], {"pooled_output": None} | extras)], self.negative
        scene = Outpainting(self.model, prompts, InpaintingInputs(conditioning, cast(Latent, latent)), tensors["cover"])
        return PolicyExample(scene, tensors["target"], tensors["ground"])


def get_ascending_sigmas(model: ModelPatcher, max_sigma: float, count: int) -> torch.Tensor:
    """Return `count` sigmas that end at `max_sigma`, evenly spaced in the timesteps of `model`."""
    table = get_sigma_table(model)
    max_index = int(torch.searchsorted(table, max_sigma))
    return torch.cat([table[torch.linspace(0, max_index, count + 1)[1:-1].long()], torch.tensor([max_sigma])])


def crop_square_around_subject(
    image: TrainingImage, size: int, augment: bool, rng: random.Random
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (canvas [1, size, size, 3], subject mask [1, size, size]) from the largest square nearest the subject.

    With `augment`, the square is scaled down, translated at random and padded by edge replication.
    """
    check_cancellation()
    pixels, mask = image.load_pixels(size)
    assert mask is not None, "filter_subjects drops images without a mask"
    image_size, side_length = Size.from_image(pixels), size
    if augment:
        side_length = round(size * rng.uniform(*AUGMENTATION_SCALE_RANGE))
    subject_box = find_bounding_box(to_array(mask) > 0.5, image_size) or Box.from_size(image_size)
    crop = subject_box.resize_about_center(Size(min(image_size), min(image_size)), image_size)
    top, left = (rng.randint(0, size - side_length) for _ in range(2))
    placement = Placement(image_size, crop, Box(top, left, top + side_length, left + side_length), Size(size, size))
    canvas, alpha = (
        torch.from_numpy(pad_to_panel(sample_crop(to_array(tensor), placement), placement))
        for tensor in (pixels, mask[..., None])
    )
    return canvas[None], (alpha[None, ..., 0] > 0.5).float()
