"""Training an IPM policy: regression on inverted latents, and an online reward that penalizes subject growth."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ...families.compatibility import check_checkpoint
from ...families.schedule import check_builtin_schedule, get_sigma_at_fraction
from ...families.support import check_instantaneous_velocity
from ...samplers.ipm.composition import dilate_subject_mask, extrapolate_latent
from ...samplers.ipm.policy import InputSpace, Policy
from ..fingerprint import get_runs_directory, hash_checkpoint, hash_model_patches, hash_values
from ..images import ImageDataset
from ..loop import TrainingRun, fork_seeded_rng
from ..trainable_copies import copy_vae
from .examples import ExampleCache, PolicyExample, get_ascending_sigmas
from .filters import filter_subjects

BATCH_SIZE = 8
REWARD_STEPS = 10  # the supplement's K
GROWTH_TOLERANCE = 0.25  # fraction of the background-to-subject distance; texture and reflected light stay below it
GROWTH_SCALE = 4.0  # so that the supplement's reward weight of 1 balances the regression loss


@dataclass(frozen=True, eq=False)
class PolicyTrainingConfig:
    """The inputs of Train IPM. The field names are its socket names."""

    model: ModelPatcher
    clip: CLIP
    vae: VAE
    pictures: ImageDataset
    steps: int
    size: int
    cfg: float
    start: float
    reward: float
    learning_rate: float
    min_area: float
    min_confidence: float
    seed: int


def train_policy(config: PolicyTrainingConfig) -> tuple[Policy, list[float], str]:
    """Return (the trained policy, per-step losses, a report). No gradient passes through the diffusion model."""
    check_instantaneous_velocity(config.model, "Train IPM")
    check_builtin_schedule(config.model)
    negative = check_checkpoint(config.model, config.clip, config.vae)
    filtered = filter_subjects(config.pictures, config.min_area, config.min_confidence, config.size)
    sigma = get_sigma_at_fraction(config.model, config.start)
    model_digests = hash_checkpoint(config.model, config.clip, config.vae)
    patches = [
        *hash_model_patches(config.model, include_sampling_patches=True),
        *sorted(config.clip.tokenizer_options.items()),
    ]
    directory = get_runs_directory() / f"ipm-{hash_values(*model_digests, config.size, sigma, *patches)}"
    cache = ExampleCache(config.model, config.clip, copy_vae(config.vae), config.size, sigma, directory, negative)
    example_ids = cache.prepare_examples(filtered.retained)
    sigmas = torch.cat([get_ascending_sigmas(config.model, sigma, REWARD_STEPS).flip(0), torch.zeros(1)])

    with torch.inference_mode(False), torch.enable_grad():
        with fork_seeded_rng(config.seed):
            policy = Policy(InputSpace.from_model(config.model, negative[0][0]), config.vae.latent_channels)

        def compute_losses(generator: torch.Generator) -> Iterator[torch.Tensor]:
            for index in torch.randint(len(example_ids), (BATCH_SIZE,), generator=generator).tolist():
                example = cache.load_example(example_ids[index])
                composition = policy.predict_composition(example.scene)
                yield ((composition - example.target).square() * (1 - example.scene.subject_alpha)).mean() / BATCH_SIZE
            if config.reward:
                seed = int(torch.randint(2**31, (), generator=generator))
                composition = policy.predict_composition(example.scene)
                yield config.reward * sample_growth_loss(composition, example, sigmas, config.cfg, seed)

        digest = hash_values(example_ids, config.steps, config.cfg, config.reward, config.learning_rate, config.seed)
        checkpoint_path = directory / f"checkpoint-{digest}.safetensors"
        run = TrainingRun(policy, config.steps, config.learning_rate, config.seed, checkpoint_path)
        run.train(compute_losses)
    return policy.requires_grad_(False), run.losses, f"{filtered.report}\n{run.format_report()}"


def sample_growth_loss(
    composition: torch.Tensor, example: PolicyExample, sigmas: torch.Tensor, cfg: float, seed: int
) -> torch.Tensor:
    """Sample from `composition` along `sigmas`, and return the growth loss of the result.

    IPM's simplified gradient is a straight-through estimator: it takes the sampler's Jacobian to be the identity.
    """
    scene = example.scene
    with torch.inference_mode():
        latent = scene.build_latent(scene.build_initial_state(composition, seed, sigmas[0]))
        sample = scene.sample_interval(latent, seed, sigmas, cfg)
    return compute_growth_loss(
        composition + (sample - composition.detach()), scene.subject_latent, example.background, scene.subject_alpha
    )


def compute_growth_loss(
    sample: torch.Tensor, subject: torch.Tensor, background: torch.Tensor, subject_alpha: torch.Tensor
) -> torch.Tensor:
    """Return a squared hinge loss on the shift of `sample` from `background` toward the nearest `subject` values.

    The three latents are [B, C, H, W]. The loss is averaged over a margin around `subject_alpha` [B, 1, H, W].
    """
    to_subject = extrapolate_latent(subject, (subject_alpha >= subject_alpha.amax()).float()) - background
    direction = torch.nn.functional.normalize(to_subject, dim=1)
    excess = ((sample - background - GROWTH_TOLERANCE * to_subject) * direction).sum(1, True)
    margin = dilate_subject_mask(subject_alpha) * (subject_alpha == 0)
    return GROWTH_SCALE * (excess.relu().square() * margin).sum() / margin.sum().clamp(min=1) / sample.shape[1]
