"""The editing families on narrow random weights: parity with their official templates, and inversion error."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from ..harness.calls import call_node
from ..harness.editing import build_edit_job, reconstruct_latent
from ..harness.editing_models import build_editing_checkpoint, is_supported_by_host
from ..harness.official_graphs import (
    OFFICIAL_TEMPLATES,
    apply_official_patches,
    compute_official_sigmas,
    encode_official_prompts,
    sample_with_euler,
)
from ..harness.reporting import TableRow
from ..nodes.fill.sampling import LeftRefillSampler

SIDE_LENGTH = 64


def evaluate_editing_families() -> Iterator[TableRow]:
    """Compare a fully masked fill at automatic settings with each template's stock nodes, at the template's steps."""
    coarse = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    image = functional.interpolate(coarse, SIDE_LENGTH, mode="bilinear").movedim(1, -1)
    for template_name, template in OFFICIAL_TEMPLATES.items():
        if not is_supported_by_host(name := template.model_name):
            continue
        checkpoint = build_editing_checkpoint(name)
        model = apply_official_patches(name, checkpoint.model)
        job = checkpoint.build_fill_job(image, torch.ones(image.shape[:-1]), None, zoom=False) | {"model": model}
        result = call_node(LeftRefillSampler, **job, scheduler=template.easel_scheduler)["samples"]
        row: TableRow = {"Template": f"`{template_name}`", "Steps": template.steps}
        sigmas = compute_official_sigmas(template, model, SIDE_LENGTH, SIDE_LENGTH)
        for column, reference in {"Largest error": image, "With another reference": 1 - image}.items():
            *prompts, latent = encode_official_prompts(name, checkpoint, [reference])
            row[column] = (
                f"{(result - sample_with_euler(model, prompts, latent, template.cfg, sigmas)).abs().max():.0e}"
            )
        edit = build_edit_job(checkpoint, image, "a", "b")
        source = edit["latent"]["samples"]
        for solver in ("lookahead", "ddim"):
            error = reconstruct_latent(checkpoint.model, source, edit["source"], solver=solver) - source
            row[f"Round trip, `{solver}`"] = f"{error.norm() / source.norm():.0%}"
        yield row
