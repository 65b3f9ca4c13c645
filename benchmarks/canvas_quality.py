"""The loss through Stitch Canvas and Crop Right when the model outputs the ground truth, and variation ranking."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nodes as stock
import torch
from torchvision.transforms.functional import InterpolationMode, affine

from ..harness.calls import call_node
from ..harness.checkpoints import load_miniature
from ..harness.fill_evaluation import PAIRS_DIRECTORY, FillScores, read_cases, score_fill
from ..harness.metrics import compute_masked_psnr, format_mean_with_interval
from ..harness.miniature.examples import make_held_out_cases
from ..harness.perfect_model import fill_with_ground_truth, run_vae_round_trip
from ..harness.reporting import TableRow
from ..nodes.fill.canvas import CropRight
from ..nodes.fill.sampling import LeftRefillSampler

RANKING_SCENE_COUNT, VARIATION_COUNT = 96, 4


def format_score_row(name: str, scores: list[FillScores]) -> TableRow:
    psnr, _, detail = torch.tensor(scores).mean(0)
    return {"Case": name, "dB in the hole": f"{psnr:.1f}", "Detail": f"{detail:.0%}"}


def evaluate_canvas_round_trip() -> Iterator[TableRow]:
    """Score ground-truth fills of a 6 MP photo from the EASEL_PAIRS directory, and of that directory's cases."""
    if not PAIRS_DIRECTORY:
        yield {"Skipped": "set EASEL_PAIRS to a directory of photos with a cases.csv"}
        return
    cases = list(read_cases(Path(PAIRS_DIRECTORY)))
    image, unrelated_image = cases[0].ground_truth, cases[-1].ground_truth
    small_holes_mask, large_hole_mask = torch.zeros(2, *image.shape[:3])
    for top, left in ((200, 200), (1000, 1400), (1800, 2500)):
        small_holes_mask[:, top : top + 60, left : left + 60] = 1
    large_hole_mask[:, 300:1800, 900:1900] = 1
    shifted = affine(image.movedim(-1, 1), 0, [37, -21], 1, [0]).movedim(1, -1)
    rotated = 0.8 * affine(image.movedim(-1, 1), 3, [37, -21], 1.05, [0], InterpolationMode.BILINEAR).movedim(1, -1)
    for name, mask, reference in (
        ("Three holes of 60 px", small_holes_mask, unrelated_image),
        ("1,000 x 1,500 px, no reference", large_hole_mask, None),
        ("An unrelated reference", large_hole_mask, unrelated_image),
        ("A shifted clean plate", large_hole_mask, shifted),
        ("A darker plate, turned and zoomed", large_hole_mask, rotated),
    ):
        yield format_score_row(
            name, [score_fill(fill_with_ground_truth(image, mask, reference=reference), image, mask)]
        )
    for name, reference in (("no reference", None), ("a shifted clean plate", shifted)):
        result = fill_with_ground_truth(
            image, large_hole_mask, partial(run_vae_round_trip, "stabilityai/sd-vae-ft-mse"), reference=reference
        )
        yield format_score_row(f"Through Stable Diffusion's VAE, {name}", [score_fill(result, image, large_hole_mask)])
    downscaled_cases = [case for case in cases if case.mask.sum() > 50_000]
    for name, reference_count in (("no reference", 0), ("one reference", 1), ("all references", 3)):
        reference_inputs = (
            dict(zip(("reference", "reference_2", "reference_3"), case.references[:reference_count], strict=False))
            for case in downscaled_cases
        )
        scores = [
            score_fill(fill_with_ground_truth(case.ground_truth, case.mask, **inputs), case.ground_truth, case.mask)
            for case, inputs in zip(downscaled_cases, reference_inputs, strict=True)
        ]
        yield format_score_row(f"{len(downscaled_cases)} large holes of the real pairs, {name}", scores)


def evaluate_variation_ranking() -> Iterator[TableRow]:
    """Rank four variations of each of 96 scenes on the miniature, at 10 steps."""
    cases = make_held_out_cases(RANKING_SCENE_COUNT)
    ground_truth_and_mask = [batch.repeat_interleave(VARIATION_COUNT, 0) for batch in (cases.target, cases.mask)]
    job = load_miniature().build_fill_job_per_target(cases.target, cases.mask, cases.reference)
    latent = call_node(LeftRefillSampler, **job, steps=10, variations=VARIATION_COUNT)
    canvas = call_node(stock.VAEDecode, vae=job["vae"], samples=latent)
    results, _ = call_node(CropRight, canvas=canvas, layout=job["layout"], best_first=True)
    scores = compute_masked_psnr(results, *ground_truth_and_mask).view(-1, VARIATION_COUNT)
    for name, selected_scores in {
        "First": scores[:, 0],
        "Last": scores[:, -1],
        "The true best": scores.amax(1),
    }.items():
        gain = selected_scores - scores.mean(1)
        yield {
            "Variation": name,
            "dB": format_mean_with_interval(selected_scores),
            "Lead over a random one": format_mean_with_interval(gain),
        }
