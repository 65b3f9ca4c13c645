"""Each job as a function of a checkpoint, so that one test can run all of them under the same conditions.

`before` and `after` are called as `(inputs, hint)`, and return the node inputs with a patched model or prompts. They
run upstream and downstream of the job's first node.
"""

from dataclasses import replace

import nodes as stock
import pytest
import torch
from comfy_extras.nodes_custom_sampler import CFGGuider, SamplerCustomAdvanced

from easel.harness.calls import call_node
from easel.harness.editing import build_edit_job, run_inversion
from easel.harness.miniature import loading
from easel.harness.miniature.turntables import render_turntable_views
from easel.harness.outpainting import build_outpainting_job
from easel.harness.token_training import generate_novel_views, load_turntable_checkpoint
from easel.nodes.edit.editing import FreeInvKSampler
from easel.nodes.fill.canvas import StitchHint
from easel.nodes.fill.sampling import LeftRefillConditioning
from easel.nodes.ipm import IPMInitLatent

SOFT_MASK = torch.linspace(0.1, 1, 64).expand(1, 64, 64)
INJECTING_UNET_EDITORS = ["plug_and_play", "prompt_to_prompt", "masactrl", "tokenflow"]


def forward_inputs(inputs, hint):
    return inputs


def apply_controlnet(inputs, hint):
    if hint is None:
        pytest.skip("Novel Views takes no conditioning")
    prompts = {name: inputs[name] for name in ("positive", "negative")}
    outputs = call_node(stock.ControlNetApplyAdvanced, **prompts, control_net=loading.load_controlnet(), image=hint)
    return inputs | dict(zip(prompts, outputs, strict=True))


def run_fill_job(checkpoint, scene, before=forward_inputs, after=forward_inputs):
    target, mask, reference = scene
    job = replace(checkpoint, panel_size=64).build_fill_job(target, mask, torch.cat([reference, reference.flip(2)]))
    hint = call_node(StitchHint, hint=target, layout=job["layout"])
    model, positive, negative, latent, _ = call_node(LeftRefillConditioning, **before(job, hint))
    inputs = after({"model": model, "positive": positive, "negative": negative}, hint)
    return call_node(stock.KSampler, **inputs, latent_image=latent, steps=3, cfg=2.5)["samples"]


def run_outpainting_job(checkpoint, scene, before=forward_inputs, after=forward_inputs):
    image, mask = scene[0][:, ::2, ::2], 1 - scene[1][:, ::2, ::2]
    job = before(build_outpainting_job(checkpoint, image, mask, "a red ball on a plain sand floor"), image)
    positive, negative, noise, sigmas, latent, _, _, sampler = call_node(IPMInitLatent, **job, steps=5, start=0.2)
    guider = call_node(CFGGuider, **after({"model": job["model"], "positive": positive, "negative": negative}, image))
    inputs = {"noise": noise, "guider": guider, "sampler": sampler, "sigmas": sigmas, "latent_image": latent}
    return call_node(SamplerCustomAdvanced, **inputs)[0]["samples"]


def run_edit_job(checkpoint, scene, before=forward_inputs, after=forward_inputs):
    image = scene[0][:, ::2, ::2]
    job = before(build_edit_job(checkpoint, image, "a red ball", "a blue cone"), image)
    inputs = after({name: job[name] for name in ("model", "positive", "negative")}, image)
    return call_node(FreeInvKSampler, **inputs, inversion=run_inversion(job, steps=3), mask=SOFT_MASK)[0]["samples"]


def run_novel_views_job(checkpoint, scene, before=forward_inputs, after=forward_inputs):
    _, poses, images = render_turntable_views(0, 3)
    checkpoint = replace(checkpoint, model=before({"model": checkpoint.model}, None)["model"])
    checkpoint = load_turntable_checkpoint(checkpoint)
    checkpoint = replace(checkpoint, model=after({"model": checkpoint.model}, None)["model"])
    return generate_novel_views(checkpoint, images[:2], poses[:2], poses[2:], steps=3)


JOBS = {
    "fill": run_fill_job,
    "outpainting": run_outpainting_job,
    "edit": run_edit_job,
    "novel_views": run_novel_views_job,
}


@pytest.fixture(scope="module", params=JOBS)
def job_runner(request, multi_view, scene):
    """A function that runs one of `JOBS`. Its `name` is the job's, and its `baseline` is the unpatched result."""

    def run_job(model=None, clip=multi_view.clip, **patches):
        checkpoint = replace(multi_view, model=model or multi_view.model.clone(), clip=clip)
        return JOBS[request.param](checkpoint, scene, **patches)

    run_job.name, run_job.baseline = request.param, run_job()
    return run_job
