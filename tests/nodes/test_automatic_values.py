"""Automatic widget values resolve per model and are reported. Explicit values are kept."""

from functools import cache

import pytest
import torch
from comfy.patcher_extension import WrappersMP
from node_helpers import conditioning_set_values

from easel.families.presets import resolve_cfg
from easel.harness.calls import Checkpoint, call_node, execute_node
from easel.harness.instruction_models import build_random_checkpoint
from easel.harness.random_models import build_random_model
from easel.nodes.edit.inversion import FreeInvInvert
from easel.nodes.fill.sampling import LeftRefillAttention, LeftRefillSampler
from easel.nodes.ipm import IPMInitLatent

UNET_VALUES = {"steps": 50, "cfg": 2.5, "sampler_name": "euler_ancestral", "scheduler": "ddim_uniform"}


@cache
def build_job(name, **config_overrides):
    image, mask = torch.rand(1, 64, 64, 3), torch.zeros(1, 64, 64)
    mask[:, 16:48, 16:48] = 1
    return Checkpoint(*build_random_checkpoint(name, **config_overrides), panel_size=64).build_fill_job(
        image, mask, image
    )


def record_fill(job, **widgets):
    """Return the node's report and the guider's (step count, cfg, sampler function), without running the network."""
    runs, model = [], job["model"].clone()

    def record_run(executor, noise, latent, sampler, sigmas, *_, **__):
        runs.append((len(sigmas) - 1, executor.class_obj.cfg, sampler.sampler_function.__name__))
        return latent

    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "test", record_run)
    return execute_node(LeftRefillSampler, **job | {"model": model}, **widgets).args[-1], runs[0]


def test_unet_defaults_are_the_authors_settings(small_job):
    assert record_fill(small_job)[1] == (50, 2.5, "sample_euler_ancestral")
    automatic, explicit = (
        call_node(LeftRefillSampler, **small_job, **widgets | {"steps": 3}) for widgets in ({}, UNET_VALUES)
    )
    assert automatic["samples"].equal(explicit["samples"])


@pytest.mark.parametrize(
    ("widgets", "expected"),
    [
        ({}, (20, 1, "sample_euler")),
        ({"steps": 50}, (50, 1, "sample_euler")),
        ({"cfg": 2.5}, (20, 2.5, "sample_euler")),
        ({"cfg": 0.0}, (20, 0, "sample_euler")),
        ({"sampler_name": "euler_ancestral"}, (20, 1, "sample_euler_ancestral")),
        ({"scheduler": "normal"}, (20, 1, "sample_euler")),
    ],
)
def test_each_widget_resolves_independently(widgets, expected):
    assert record_fill(build_job("kontext"), **widgets)[1] == expected


def test_report_marks_automatic_values():
    expected = "Flux.2: steps 4, cfg 1 (auto), sampler_name euler (auto), scheduler simple (auto)"
    assert record_fill(build_job("klein"), steps=4)[0] == f"{expected}, with Flux2Scheduler's sigmas"


def test_qwen_2511_gets_40_steps():
    job = build_job("qwen")
    positive = conditioning_set_values(job["positive"], {"reference_latents_method": "index_timestep_zero"})
    assert record_fill(job)[1][0] == 20
    assert record_fill(job | {"positive": positive})[1][0] == 40
    assert record_fill(build_job("qwen", default_ref_method="index_timestep_zero"))[1][0] == 40


@pytest.mark.parametrize("node", [LeftRefillSampler, LeftRefillAttention])
@pytest.mark.parametrize("name", ["kontext", "klein", "qwen", "z_image"])
def test_unet_values_on_a_flow_model_raise_before_encoding(node, name):
    with pytest.raises(ValueError, match="`ddim_uniform`.*below full noise.*`auto`"):
        call_node(node, **build_job(name) | {"vae": None}, **UNET_VALUES)


def test_other_negative_cfg_raises():
    with pytest.raises(ValueError, match=r"`cfg` is -0\.5"):
        call_node(LeftRefillSampler, **build_job("klein"), cfg=-0.5)


def build_scene_inputs():
    job = build_job("kontext")
    return {name: job[name] for name in ("model", "vae", "positive", "negative", "mask")} | {"image": job["canvas"]}


@pytest.mark.parametrize(("widgets", "expected"), [({}, 1), ({"cfg": 5.0}, 5)])
def test_scene_guider_gets_the_resolved_cfg(widgets, expected):
    output = execute_node(IPMInitLatent, **build_scene_inputs(), steps=3, **widgets)
    assert output.args[6].cfg == expected
    assert f"cfg {expected}" in output.ui.value


def test_hybrid_scene_rejects_a_schedule_below_full_noise():
    with pytest.raises(ValueError, match="below full noise.*`simple`"):
        call_node(IPMInitLatent, **build_scene_inputs(), scheduler="ddim_uniform", hybrid=0.5)


@pytest.mark.parametrize(("family", "expected"), [("flux", "1"), ("sd15", "5.0")])
def test_automatic_cfg_has_the_repr_in_released_checkpoint_fingerprints(family, expected):
    assert repr(resolve_cfg(build_random_model(family), -1.0, 5.0)) == expected


def test_inversion_reports_limited_branches_and_steps():
    job = build_job("z_image")
    inputs = {"model": job["model"], "latent": {"samples": torch.randn(1, 16, 2, 2)}, "source": job["positive"]}
    assert execute_node(FreeInvInvert, **inputs, steps=2).args[-1] == "All settings were used as typed."
    report = execute_node(FreeInvInvert, **inputs, steps=60, strength=0.05, branches=2, transform="none").ui.value
    assert "`branches` is 2, but `none` has only 1" in report
    assert "`steps` is 60, but the model has only 50" in report
