"""Subject expansion and scene quality when outpainting around the miniature's held-out subjects."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import folder_paths

from ..harness.checkpoints import load_miniature
from ..harness.images import save_contact_sheet
from ..harness.metrics import format_mean_with_interval
from ..harness.outpainting import (
    run_ipm_training,
    sample_with_ipm,
    sample_without_ipm,
    write_training_dataset,
)
from ..harness.outpainting_evaluation import OutpaintingEvaluation, OutpaintingScores
from ..harness.reporting import TableRow
from ..harness.server import ROOT
from ..imaging.core.push_pull import push_pull_fill_batch
from ..nodes.ipm import IPMInitLatent

SUBJECT_COUNT, TRAINING_IMAGE_COUNT = 200, 256
POLICY_CACHE_DIRECTORY = ROOT / ".build" / "ipm"  # caches the trained policies across runs


@functools.cache
def get_outpainting_evaluation(subject_count: int) -> OutpaintingEvaluation:
    return OutpaintingEvaluation(load_miniature(), subject_count)


@functools.cache
def get_trained_policy(reward: float) -> Any:
    folder_paths.set_output_directory(str(POLICY_CACHE_DIRECTORY))
    return run_ipm_training(
        load_miniature(),
        write_training_dataset(POLICY_CACHE_DIRECTORY / "pictures", TRAINING_IMAGE_COUNT),
        reward=reward,
    )[0]


def evaluate_subject_expansion() -> Iterator[TableRow]:
    """Outpaint 200 subjects, positions and prompts at IPM Init Latent's defaults. Changes are paired by subject."""
    evaluation = get_outpainting_evaluation(SUBJECT_COUNT)
    job = evaluation.job
    start = IPMInitLatent.INPUT_TYPES()["required"]["start"][1]["default"]
    scores_by_method: dict[str, OutpaintingScores] = {}
    methods: dict[str, Callable[[], Any]] = {
        "Ordinary": lambda: sample_without_ipm(job),
        "Blurred pre-fill": lambda: sample_without_ipm(
            job, push_pull_fill_batch(job["image"], 1 - job["mask"]), denoise=1 - start / 2
        ),
        "IPM, drafted": lambda: sample_with_ipm(job),
        "IPM, policy without the reward": lambda: sample_with_ipm(job, policy=get_trained_policy(0.0)),
        "IPM, policy": lambda: sample_with_ipm(job, policy=get_trained_policy(1.0)),
    }
    for name, sample in methods.items():
        previous = next(reversed(scores_by_method.values()), None)
        scores = scores_by_method[name] = evaluation.score_latent(sample())
        baseline = scores_by_method["Ordinary"]
        agreement_change = format_mean_with_interval(scores.agreement - baseline.agreement)
        yield {
            "Start": name,
            "Expansion, %": format_mean_with_interval(scores.expansion),
            "Against ordinary": format_mean_with_interval(scores.expansion - baseline.expansion),
            "Against the row above": format_mean_with_interval(scores.expansion - (previous or scores).expansion),
            "Agreement": f"{scores.agreement.mean():.3f}, {agreement_change}",
            "Detail": f"{scores.detail.mean():.2f}, {format_mean_with_interval(scores.detail - baseline.detail)}",
        }
    columns = {name: list(scores_by_method[name].images[:5]) for name in ("Ordinary", "IPM, drafted", "IPM, policy")}
    footer = "The first five reported subjects, on the miniature test model. Not Stable Diffusion."
    save_contact_sheet("outpainting", {"Subject": list(job["image"][:5]), **columns}, footer)


def evaluate_hybrid_weights() -> Iterator[TableRow]:
    """Sweep `hybrid` with the trained policy on 200 subjects. Diversity is two seeds' RMS difference, in levels."""
    evaluation = get_outpainting_evaluation(SUBJECT_COUNT)
    for hybrid_weight in (0.0, 0.5, 1.0):
        first_scores, second_scores = (
            evaluation.score_latent(
                sample_with_ipm(evaluation.job, policy=get_trained_policy(1.0), hybrid=hybrid_weight, seed=seed)
            )
            for seed in (0, 1)
        )
        yield {
            "hybrid": hybrid_weight,
            "Expansion, %": format_mean_with_interval((first_scores.expansion + second_scores.expansion) / 2),
            "Diversity": format_mean_with_interval(
                255 * (first_scores.images - second_scores.images).square().mean((1, 2, 3)).sqrt()
            ),
        }
