"""Shadow transfer and relighting against ray-cast ground truth, and seam visibility after tiled refinement."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from ..harness.calls import call_node
from ..harness.checkpoints import load_miniature
from ..harness.images import save_contact_sheet
from ..harness.metrics import compute_masked_psnr, format_mean_with_interval
from ..harness.miniature.products import render_product_and_floor
from ..harness.miniature.studio import ProductRender, render_product
from ..harness.perfect_model import run_vae_round_trip
from ..harness.reporting import TableRow
from ..harness.shadow_evaluation import SIMULATED_MODELS, ShadowTrial, SimulatedModel, compute_detail_retention
from ..harness.tiling import add_random_texture, measure_seams, merge_tiles_baseline, refine_tile
from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_tensor
from ..nodes.tiles import MergeTiles, SplitTiles

FIRST_SCENE_INDEX = 100  # the constants were tuned on lower indices


def score_shadow_transfer(trials: Iterable[ShadowTrial], models: dict[str, SimulatedModel]) -> Iterator[TableRow]:
    """Yield a row of metrics over `trials` for each of `models`, and one for a composite with no shadow."""
    metrics: defaultdict[str, list[tuple[float, ...]]] = defaultdict(list)
    for trial in trials:
        unchanged_floor_mask = ~trial.changed_floor_mask & (trial.shot.cutout_rgba[..., 3] == 0)
        for name, run_model in models.items():
            model_output, start_time = run_model(trial), time.process_time()
            image = trial.run_restore_photo(model_output)[0]
            seconds = time.process_time() - start_time
            false_positives = (image.sub(trial.shot.floor).abs_().amax(-1) > 0.02)[unchanged_floor_mask].count_nonzero()
            baseline_scores = trial.score_shadow(trial.paste_upscaled_output(model_output))
            metrics[name].append(
                (
                    *trial.score_shadow(image),
                    *baseline_scores,
                    false_positives / trial.changed_floor_mask.count_nonzero(),
                    seconds,
                )
            )
        metrics["No shadow at all"].append((*trial.score_shadow(trial.shot.background), *[torch.nan] * 4))
        del trial, image  # free them before the next scene is rendered
    for name, records in metrics.items():
        psnr, detail, baseline_psnr, baseline_detail, false_positives, times = torch.tensor(records).T
        row: TableRow = {
            "The model": name,
            "dB": format_mean_with_interval(psnr),
            "Worst dB": f"{psnr.min():.1f}",
            "Detail": f"{detail.mean():.0%}",
            "Worst detail": f"{detail.min():.0%}",
            "Enlarged painting": f"{baseline_psnr.mean():.1f} dB, {baseline_detail.mean():.0%}",
            "False light, of the shadow's area": f"{false_positives.mean():.0%}",
            "Restore Photo, CPU s": f"{times.mean():.1f}",
        }
        yield {column: "" if "nan" in str(value) else value for column, value in row.items()}


def evaluate_shadow_transfer() -> Iterator[TableRow]:
    """Score 12 ray-cast scenes of 2160x1440, only where the product changes the floor's illumination by 2% or more."""
    yield from score_shadow_transfer(
        (ShadowTrial(render_product(FIRST_SCENE_INDEX + index, Size(1440, 2160), True)) for index in range(12)),
        SIMULATED_MODELS,
    )


def evaluate_shadow_transfer_24mp() -> Iterator[TableRow]:
    """Score three further scenes of 6000x4000: a cube, a cone and a sphere. Requires 6 GB of RAM."""
    trials = (ShadowTrial(render_product(FIRST_SCENE_INDEX + index, Size(4000, 6000))) for index in range(12, 15))
    yield from score_shadow_transfer(trials, {"Perfect": SIMULATED_MODELS["Perfect"]})


def evaluate_shadow_transfer_vae() -> Iterator[TableRow]:
    """Score four scenes of 1500x1000, with the ground truth at 256 px reconstructed by Stable Diffusion's VAE."""

    def run_model(trial: ShadowTrial) -> torch.Tensor:
        model_output = trial.simulate_model_output(trial.shot.floor)
        return run_vae_round_trip("stabilityai/sd-vae-ft-mse", model_output[None])[0].clamp(0, 1)

    yield from score_shadow_transfer(
        (ShadowTrial(render_product(FIRST_SCENE_INDEX + index, Size(1000, 1500)), 256) for index in range(4)),
        {"VAE": run_model},
    )


def evaluate_shadow_transfer_miniature() -> Iterator[TableRow]:
    """Score 12 objects on their empty floors at 384 px. The miniature inpaints at 128 px, with denoise 0.6."""
    checkpoint, captions = load_miniature(), {}
    for index in range(FIRST_SCENE_INDEX, FIRST_SCENE_INDEX + 12):
        cutout_rgba, floor, ground_truth, caption = render_product_and_floor(index, 384)
        product_render = ProductRender(floor, ground_truth, cutout_rgba, cutout_rgba[..., :3], None)
        captions[ShadowTrial(product_render, checkpoint.panel_size)] = caption
    sampler_settings = {"steps": 8, "cfg": 3, "scheduler": "simple", "denoise": 0.6}
    model_outputs = {
        trial: refine_tile(
            checkpoint, trial.place_on_photo_outputs[0], trial.place_on_photo_outputs[1], text, **sampler_settings
        )[0]
        for trial, text in captions.items()
    }
    yield from score_shadow_transfer(model_outputs, {"Miniature": model_outputs.__getitem__})
    examples = list(model_outputs.items())[:6]
    columns = {
        "Photo": [trial.shot.background for trial, _ in examples],
        "Painted crop": [model_output for _, model_output in examples],
        "Restore Photo": [trial.run_restore_photo(model_output)[0] for trial, model_output in examples],
        "Truth": [trial.shot.floor for trial, _ in examples],
    }
    save_contact_sheet(
        "on-photo", columns, "The first six reported toys, on the miniature test model. Not Stable Diffusion."
    )


def evaluate_relighting() -> Iterator[TableRow]:
    """Score six products with text at 1500x1000, against the same product ray-cast in the scene's light."""
    cases = {"0": (True, 0), "1, a perfect model relit it": (True, 1), "1, the model left it alone": (False, 1)}
    metrics: defaultdict[str, list[tuple[float, ...]]] = defaultdict(list)
    for index in range(6):
        trial = ShadowTrial(product_render := render_product(FIRST_SCENE_INDEX + index, Size(1000, 1500)))
        product_mask, ground_truth = (
            product_render.cutout_rgba[..., 3] == 1,
            product_render.composite_product(product_render.floor, relit=True),
        )
        images = {
            name: trial.run_restore_photo(
                trial.simulate_model_output(product_render.floor, is_relit), relight=strength
            )[0]
            for name, (is_relit, strength) in cases.items()
        }
        images["The enlarged painting"] = trial.paste_upscaled_output(
            trial.simulate_model_output(product_render.floor, relit=True)
        )
        for name, image in images.items():
            psnr = compute_masked_psnr(image[None], ground_truth[None], product_mask[None].float()).item()
            metrics[name].append((psnr, compute_detail_retention(image, ground_truth, product_mask)))
    for name, records in metrics.items():
        psnrs, detail = torch.tensor(records).T
        yield {
            "relight": name,
            "dB": format_mean_with_interval(psnrs),
            "Lettering's contrast": f"{detail.mean():.0%}",
        }


def evaluate_tile_seams() -> Iterator[TableRow]:
    """Measure each metric on the seams relative to its value between them, so that 1 is an invisible seam."""
    checkpoint, (*_, miniature_scene, caption) = load_miniature(), render_product_and_floor(FIRST_SCENE_INDEX, 128)

    def refine_tiles(tiles: list[torch.Tensor], masks: list[torch.Tensor], seeds: list[int]) -> list[torch.Tensor]:
        sampler_settings = {"steps": 4, "cfg": 3, "scheduler": "simple", "denoise": 0.3}
        records = zip(tiles, masks, seeds, strict=True)
        return [
            refine_tile(checkpoint, tile, mask, caption, seed=seed, **sampler_settings) for tile, mask, seed in records
        ]

    for name, scene, size, panel_size in (
        ("Simulated, 3840x2160", render_product(FIRST_SCENE_INDEX, Size(432, 768)).floor, Size(2160, 3840), 512),
        ("Miniature, 570x460", miniature_scene, Size(460, 570), checkpoint.panel_size),
    ):
        tiles, masks, tiling, seeds = call_node(
            SplitTiles, image=resize_tensor(scene, size).clamp(0, 1)[None], panel_size=panel_size
        )
        results = refine_tiles(tiles, masks, seeds) if scene is miniature_scene else add_random_texture(tiles)
        for merge_method, merged in {
            "Cut": merge_tiles_baseline(results, tiling, feathered=False),
            "Cross-faded": merge_tiles_baseline(results, tiling, feathered=True),
            "Merge Tiles": call_node(MergeTiles, tiles=results, tiling=[tiling]),
        }.items():
            color_step, texture = measure_seams(merged, tiling)
            yield {
                "Model": name,
                "Tiles": len(tiles),
                "Join": merge_method,
                "Step": f"{color_step:.2f}",
                "Texture": f"{texture:.2f}",
            }
