"""Every job with a LoRA, a ControlNet and ComfyUI's model patches, after a failed run, and in a batch."""

import gc
from collections import Counter

import comfy.model_management
import comfy.sd
import nodes as stock
import pytest
import torch
from comfy_extras.nodes_differential_diffusion import DifferentialDiffusion
from comfy_extras.nodes_freelunch import FreeU_V2
from comfy_extras.nodes_model_downscale import PatchModelAddDownscale
from comfy_extras.nodes_pag import PerturbedAttentionGuidance

from easel.harness.calls import call_node
from easel.harness.editing import build_edit_job, sample_edited_latent
from easel.harness.outpainting import build_outpainting_job
from easel.nodes.ipm import IPMInitLatent
from easel.tests.jobs.conftest import apply_controlnet


def create_model_patch(node, **widgets):
    return lambda inputs, hint: inputs | {"model": call_node(node, model=inputs["model"], **widgets)}


def apply_lora(inputs, hint):
    key, weights = "lora_unet_middle_block_1_proj_out", torch.linspace(-0.3, 0.3, 512).sin()
    lora = {f"{key}.lora_up.weight": weights.view(128, 4), f"{key}.lora_down.weight": weights.view(4, 128)}
    return inputs | {"model": comfy.sd.load_lora_for_models(inputs["model"], None, lora, 1, 0)[0]}


PATCHES = {
    "LoRA": apply_lora,
    "ControlNet": apply_controlnet,
    "FreeU": create_model_patch(FreeU_V2),
    "PAG": create_model_patch(PerturbedAttentionGuidance),
    "Deep Shrink": create_model_patch(PatchModelAddDownscale, block_number=1, end_percent=0.7),
    "Differential Diffusion": create_model_patch(DifferentialDiffusion),
}


@pytest.mark.parametrize("patch_name", PATCHES)
def test_patch_takes_effect_upstream_and_downstream(job_runner, patch_name):
    upstream, downstream = job_runner(before=PATCHES[patch_name]), job_runner(after=PATCHES[patch_name])
    # Differential Diffusion acts on a soft noise mask, which only the edit job has.
    expects_effect = patch_name != "Differential Diffusion" or job_runner.name == "edit"
    for result in (upstream, downstream):
        assert result.isfinite().all()
        assert ((result - job_runner.baseline).abs().max() > 1e-3) == expects_effect
    # The other jobs also sample in their first node, so their result depends on the order.
    if job_runner.name in ("fill", "novel_views"):
        assert torch.allclose(upstream, downstream, atol=1e-3)


def test_third_party_hooks_are_called_upstream_and_downstream(job_runner):
    call_counts = Counter()

    def create_counting_patch(position):
        def add_hooks(inputs, hint):
            model = inputs["model"].clone()
            model.set_model_attn1_patch(lambda q, k, v, options: call_counts.update([(position, "attn1")]) or (q, k, v))
            model.set_model_sampler_post_cfg_function(
                lambda step: call_counts.update([(position, "cfg")]) or step["denoised"]
            )
            return inputs | {"model": model}

        return add_hooks

    result = job_runner(before=create_counting_patch("before"), after=create_counting_patch("after"))
    assert torch.equal(result, job_runner.baseline)
    for hook in ("attn1", "cfg"):
        assert call_counts["before", hook] >= call_counts["after", hook] >= 3, hook


def test_text_encoder_of_another_family_is_rejected(job_runner, clips):
    with pytest.raises(ValueError, match="SD1.5"):
        job_runner(clip=clips["sd15"])


def test_interrupt_or_error_in_any_forward_pass_does_not_affect_later_runs(job_runner, multi_view):
    def run_stock_sampler():
        prompt = call_node(stock.CLIPTextEncode, clip=multi_view.clip, text="a red ball")
        inputs = {"positive": prompt, "negative": prompt, "latent_image": {"samples": torch.zeros(1, 4, 8, 8)}}
        return call_node(stock.KSampler, model=multi_view.model, **inputs, steps=1)["samples"]

    def build_failing_model(pass_number):
        """Return a model that fails in forward pass `pass_number` (from 1), and a list with one entry per pass."""
        model, passes = multi_view.model.clone(), []

        def inject_failure(hidden, skip, options):
            if options["block"] == ("output", 1):
                passes.append(None)
                if len(passes) == pass_number:
                    if pass_number % 2:
                        raise RuntimeError("injected failure")
                    comfy.model_management.interrupt_current_processing()
            return hidden, skip

        model.set_model_output_block_patch(inject_failure)
        return model, passes

    expected_stock_result = run_stock_sampler()
    model, passes = build_failing_model(0)
    job_runner(model)
    assert len(passes) >= 3
    for pass_number in range(1, len(passes) + 1):
        model, _ = build_failing_model(pass_number)
        with pytest.raises(RuntimeError if pass_number % 2 else comfy.model_management.InterruptProcessingException):
            job_runner(model)
        assert torch.equal(run_stock_sampler(), expected_stock_result)
        assert torch.equal(job_runner(model), job_runner.baseline)


def test_repeated_runs_ignore_global_seed_and_leak_no_tensors(job_runner):
    def count_tensors_after_runs(run_count):
        for seed in range(run_count):
            torch.manual_seed(seed)
            assert torch.equal(job_runner(), job_runner.baseline)
        gc.collect()
        return sum(issubclass(type(instance), torch.Tensor) for instance in gc.get_objects())

    steady_state_count = count_tensors_after_runs(2)
    assert count_tensors_after_runs(3) <= steady_state_count


def test_edit_is_independent_of_other_batch_items(miniature, scene):
    images = torch.cat([scene[2] * 0.5, scene[0]])[:, ::2, ::2]
    unbatched, batched = (
        sample_edited_latent(build_edit_job(miniature, batch, "a red ball", "a blue cone"), steps=4)
        for batch in (images[1:], images)
    )
    assert torch.allclose(unbatched[0], batched[1], atol=1e-2)


def test_ipm_initial_latent_is_independent_of_other_batch_items(miniature, scene):
    images, masks = torch.cat([scene[0], scene[2] * 0.5]), torch.cat([1 - scene[1], scene[1]])
    jobs = (build_outpainting_job(miniature, images[:count], masks[:count], "a red ball") for count in (1, 2))
    unbatched, batched = (call_node(IPMInitLatent, **job)[4]["samples"] for job in jobs)
    assert torch.allclose(unbatched[0], batched[0], atol=1e-2)
