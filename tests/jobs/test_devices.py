"""Every job and both trainers on a simulated GPU, where a tensor on the wrong device raises."""

from dataclasses import replace

import comfy.model_management
import pytest
import torch
from comfy import multigpu
from comfy_extras.nodes_differential_diffusion import DifferentialDiffusion

from easel.harness import checkpoints
from easel.harness.calls import Checkpoint, call_node, decode_and_crop, run_fill
from easel.harness.devices import CPU, GPU, OTHER_GPU, SimulatedDevices, get_simulated_device, simulate_gpu
from easel.harness.editing import build_edit_job, decode_latent, sample_edited_latent
from easel.harness.miniature import loading
from easel.harness.miniature.turntables import render_turntable_views
from easel.harness.outpainting import build_outpainting_job, run_ipm_training, sample_with_ipm, write_training_dataset
from easel.harness.random_models import build_random_clip, build_random_model, build_random_vae
from easel.harness.token_training import (
    generate_novel_views,
    load_turntable_checkpoint,
    redirect_comfyui_directories,
    train_tokens,
    write_turntables,
)
from easel.nodes.fill.canvas import StitchHint
from easel.nodes.fill.sampling import LeftRefillAttention
from easel.samplers.freeinv.editing import EDITORS
from easel.samplers.freeinv.velocity_model import VelocityModel
from easel.tests.jobs.conftest import INJECTING_UNET_EDITORS, SOFT_MASK, apply_controlnet


@pytest.fixture(scope="module", params=[False, True], ids=["default", "gpu only"])
def is_gpu_only(request):
    return request.param


@pytest.fixture(scope="module")
def loaded_checkpoint(is_gpu_only):
    with simulate_gpu(is_gpu_only):
        return replace(checkpoints.load_miniature(multi_view=True), panel_size=64)


@pytest.fixture
def gpu_checkpoint(loaded_checkpoint, is_gpu_only):
    with simulate_gpu(is_gpu_only):
        yield loaded_checkpoint


@pytest.fixture
def small_scene(gpu_checkpoint, scene):
    """(target, mask, reference) at half resolution, on the device where an upstream node would return them."""
    return [tensor[:, ::2, ::2].to(comfy.model_management.intermediate_device()) for tensor in scene]


@pytest.fixture
def input_directory(tmp_path, embeddings):
    with redirect_comfyui_directories(tmp_path):
        yield tmp_path / "input"


def assert_ran_on_gpu(checkpoint, *results):
    weights = checkpoint.model.model.diffusion_model.parameters()
    assert {get_simulated_device(weight) for weight in weights} == {GPU}
    for result in results:
        assert result.isfinite().all()


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda on_cpu, on_gpu: on_cpu + on_gpu,
        lambda on_cpu, on_gpu: on_cpu * on_gpu.sum(),
        lambda on_cpu, on_gpu: torch.stack([on_cpu.sum(), on_gpu.sum()]),
        lambda on_cpu, on_gpu: on_cpu[on_gpu > 0],
        lambda on_cpu, on_gpu: on_gpu.numpy(),
        lambda on_cpu, on_gpu: on_gpu.new_zeros(2)[:1].double() - on_gpu.cpu(),
        lambda on_cpu, on_gpu: torch.nn.Linear(2, 2).to(GPU)(on_cpu),
        lambda on_cpu, on_gpu: on_cpu.to(on_gpu) + on_gpu.to(OTHER_GPU),
    ],
)
def test_simulation_rejects_operations_that_cuda_rejects(invalid_operation):
    with SimulatedDevices():
        on_cpu, on_gpu = torch.ones(2), torch.ones(2, device=GPU)
        with pytest.raises(RuntimeError, match="wrong device"):
            invalid_operation(on_cpu, on_gpu)


def test_simulation_accepts_cpu_indices_and_scalars():
    with SimulatedDevices():
        on_cpu, on_gpu = torch.ones(2), torch.ones(2, device=GPU)
        assert (on_gpu[on_cpu > 0] * on_cpu.sum() + on_cpu.to(on_gpu)).device == GPU
        assert on_cpu.device == CPU


def test_injected_device_mismatch_fails_a_job(gpu_checkpoint, small_scene, monkeypatch):
    monkeypatch.setattr(VelocityModel, "compute_step_mask", lambda self, sigma, mask, sigmas: mask.to(self.device))
    with pytest.raises(RuntimeError, match="`lerp`.*wrong device"):
        sample_edited_latent(build_edit_job(gpu_checkpoint, small_scene[0], "a red ball", "a blue cone"), steps=2)


@pytest.mark.parametrize(
    ("view_count", "widgets"), [(1, {"steps": 11, "speed": "fast"}), (2, {"steps": 2, "denoise": 0.8})]
)
def test_fill_with_controlnet_runs_on_gpu(gpu_checkpoint, small_scene, view_count, widgets):
    target, mask, reference = small_scene
    job = gpu_checkpoint.build_fill_job(target, mask, torch.cat([reference, reference.flip(2)])[:view_count])
    job = apply_controlnet(job, call_node(StitchHint, hint=target, layout=job["layout"]))
    assert_ran_on_gpu(gpu_checkpoint, run_fill(job, **widgets))


def test_attention_map_runs_on_gpu(gpu_checkpoint, small_scene):
    target, mask, reference = small_scene
    job = gpu_checkpoint.build_fill_job(target, mask, torch.cat([reference, reference.flip(2)]))
    latent, *attention_maps = call_node(LeftRefillAttention, **job, steps=2)
    assert_ran_on_gpu(gpu_checkpoint, decode_and_crop(job, latent), *attention_maps)


def test_ipm_training_and_each_initialization_run_on_gpu(gpu_checkpoint, small_scene, input_directory):
    image, mask, backdrop = small_scene
    policy = run_ipm_training(gpu_checkpoint, write_training_dataset(input_directory / "scenes", 1), steps=1)[0]
    job = build_outpainting_job(gpu_checkpoint, image, 1 - mask, "a red ball")
    for initialization in ({}, {"backdrop": backdrop, "hybrid": 0.5}, {"policy": policy}):
        assert_ran_on_gpu(gpu_checkpoint, sample_with_ipm(job, steps=3, **initialization))


@pytest.mark.parametrize("editor", [name for name in EDITORS if name != "value_injection"])
def test_edit_with_soft_mask_runs_on_gpu(gpu_checkpoint, small_scene, editor):
    frames = torch.cat([small_scene[0].roll(shift, 2) for shift in range(2 if editor == "tokenflow" else 1)])
    job = build_edit_job(gpu_checkpoint, frames, "a red ball", "a blue cone")
    if editor == "none":
        job = apply_controlnet(job, frames) | {"model": call_node(DifferentialDiffusion, model=job["model"])}
    latent = sample_edited_latent(job, steps=2, editor=editor, mask=SOFT_MASK.to(frames))
    assert_ran_on_gpu(gpu_checkpoint, decode_latent(gpu_checkpoint, latent))


def test_flux_edit_runs_on_gpu(gpu_checkpoint):
    flux = Checkpoint(build_random_model("flux", inpainting=False), None, None)
    prompts = {
        name: [[torch.randn(1, 5, 4096), {"pooled_output": torch.randn(1, 768)}]]
        for name in ("source", "positive", "negative")
    }
    job = prompts | {"model": flux.model, "latent": {"samples": torch.randn(1, 16, 8, 8)}}
    assert_ran_on_gpu(flux, sample_edited_latent(job, steps=2, editor="value_injection", mask=SOFT_MASK))


def test_novel_views_run_on_gpu(gpu_checkpoint):
    _, poses, images = render_turntable_views(0, 3)
    images = images.to(comfy.model_management.intermediate_device())
    checkpoint = load_turntable_checkpoint(gpu_checkpoint)
    views = generate_novel_views(checkpoint, images[:2], poses[:2], poses[2:], steps=1, adaptive_mask=True)
    assert_ran_on_gpu(gpu_checkpoint, views)


@pytest.mark.parametrize(("task", "train"), [("fill", "tokens and U-Net"), ("novel views", "tokens and LoRA")])
def test_token_training_runs_on_gpu(gpu_checkpoint, input_directory, task, train):
    write_turntables(input_directory / "toys", 1, view_count=3)
    trained = train_tokens(gpu_checkpoint, "toys", {"task": task, "views": 2}, steps=1, batch=1, train=train)
    assert trained.model.patches


def test_sdxl_training_runs_on_gpu_with_labels_created_on_cpu(input_directory):
    write_turntables(input_directory / "toys", 1, view_count=2)
    with simulate_gpu():
        components = build_random_model("sdxl"), build_random_clip("sdxl"), build_random_vae("sdxl")
        sdxl = Checkpoint(*components, panel_size=64)
        assert train_tokens(sdxl, "toys", {}, steps=1, batch=1).tokens != sdxl.tokens


@pytest.fixture
def checkpoint_pair(monkeypatch):
    """(a checkpoint on one GPU, the same with its prompts distributed over two GPUs, as by MultiGPU CFG Split)."""
    monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda **_: [GPU, OTHER_GPU])
    worker_loop, used_devices = multigpu.MultiGPUThreadPool._worker_loop, set()

    def run_simulated_worker(*args):
        with SimulatedDevices():
            worker_loop(*args)

    monkeypatch.setattr(multigpu.MultiGPUThreadPool, "_worker_loop", run_simulated_worker)
    with simulate_gpu():
        checkpoint = replace(checkpoints.load_miniature(multi_view=True), panel_size=64)
        checkpoint.model.cached_patcher_init = loading.load_model, (True,)
        model = multigpu.create_multigpu_deepclones(checkpoint.model, 2)
        model.set_model_input_block_patch(lambda hidden, options: used_devices.add(hidden.device) or hidden)
        yield checkpoint, replace(checkpoint, model=model)
    assert used_devices == {GPU, OTHER_GPU}


def test_multi_gpu_fill_with_chained_controlnets_matches_single_gpu(checkpoint_pair, scene):
    job = checkpoint_pair[0].build_fill_job(*scene)
    for hint in (scene[0], scene[2]):
        job = apply_controlnet(job, call_node(StitchHint, hint=hint, layout=job["layout"]))
    results = [run_fill(job | {"model": checkpoint.model}, steps=2) for checkpoint in checkpoint_pair]
    assert torch.allclose(*results, atol=1e-3)


def test_multi_gpu_edit_with_rotated_controlnet_hints_matches_single_gpu(checkpoint_pair, scene):
    image = scene[0][:, ::2, ::2]
    job = build_edit_job(checkpoint_pair[0], image, "a red ball", "a blue cone")
    job = apply_controlnet(apply_controlnet(job, image), image.flip(1))
    widgets = {"steps": 3, "editor": "none", "preserve": 0.0, "transform": "rotate"}
    results = [sample_edited_latent(job, model=checkpoint.model, **widgets) for checkpoint in checkpoint_pair]
    assert torch.allclose(*results, atol=1e-3)


@pytest.mark.parametrize("editor", INJECTING_UNET_EDITORS)
def test_multi_gpu_feature_injection_matches_single_gpu(checkpoint_pair, scene, editor):
    job = build_edit_job(checkpoint_pair[0], scene[0][:, ::2, ::2].repeat(2, 1, 1, 1), "a red ball", "a blue cone")
    job["positive"] = job["positive"] * 3  # so that some of the combined prompts run on the second GPU
    results = [
        sample_edited_latent(job, model=checkpoint.model, steps=2, editor=editor) for checkpoint in checkpoint_pair
    ]
    assert torch.allclose(*results, atol=1e-3)


def test_multi_gpu_attention_map_and_novel_views_match_single_gpu(checkpoint_pair, scene):
    _, poses, images = render_turntable_views(0, 3)
    attention_maps = [
        call_node(LeftRefillAttention, **checkpoint.build_fill_job(*scene), steps=1)[1]
        for checkpoint in checkpoint_pair
    ]
    views = [
        generate_novel_views(load_turntable_checkpoint(checkpoint), images[:2], poses[:2], poses[2:], steps=1)
        for checkpoint in checkpoint_pair
    ]
    assert torch.allclose(*attention_maps, atol=1e-3)
    assert torch.allclose(*views, atol=1e-3)
