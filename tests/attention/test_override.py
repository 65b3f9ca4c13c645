"""Easel's attention override combined with a checkpoint's preferred kernel, a chained override and SeamlessTiling."""

import comfy.ldm.modules.attention as comfy_attention
import nodes as stock
import pytest
import torch
from comfy_extras.nodes_edit_model import ReferenceLatent

from easel.attention.override import ATTENTION_OVERRIDE_KEY
from easel.families.conditioning import encode_text
from easel.harness.calls import call_node
from easel.harness.editing import sample_edited_latent
from easel.harness.instruction_models import build_random_checkpoint
from easel.nodes.patches import BlockCausalAttention, FastSampling

EACH_PATCH = pytest.mark.parametrize(("node", "widgets"), [(BlockCausalAttention, {"views": 1}), (FastSampling, {})])
NEEDS_KERNEL_SELECTION = pytest.mark.skipif(
    not hasattr(comfy_attention, "ComfyAttention"),
    reason="this ComfyUI has no preferred_attention or container_function",
)


def sample_masked(model, clip):
    latent = {"samples": torch.randn(1, 16, 16, 16, generator=torch.Generator().manual_seed(0))}
    prompt = call_node(ReferenceLatent, conditioning=encode_text(clip, "fill it"), latent=latent)
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 6:8, 6:8] = 1
    inputs = {"positive": prompt, "negative": prompt, "latent_image": latent | {"noise_mask": mask}}
    return call_node(stock.KSampler, model=model, **inputs, steps=4, cfg=1.0, scheduler="simple")["samples"]


def apply_seamless_tiling(model):
    seamless = pytest.importorskip("comfy_extras.nodes_seamless", reason="this ComfyUI has no SeamlessTiling")
    return call_node(seamless.SeamlessTiling, model=model)


@NEEDS_KERNEL_SELECTION
@EACH_PATCH
def test_each_layer_runs_its_preferred_kernel(node, widgets):
    model, clip, _ = build_random_checkpoint("kontext")
    block, block_types = model.model.diffusion_model.double_blocks[0], []

    def record_block_type(*args, **kwargs):
        block_types.append(kwargs["transformer_options"]["block_type"])
        return comfy_attention.attention_pytorch(*args, **kwargs)

    block.comfy_attention.function = record_block_type
    sample_masked(call_node(node, model=model, **widgets), clip)
    assert len(block_types) >= 4
    assert set(block_types) == {"double"}
    assert not block._forward_pre_hooks


@NEEDS_KERNEL_SELECTION
def test_sparse_kernel_is_not_given_a_subset_of_the_queries():
    model, clip, _ = build_random_checkpoint("kontext")
    preference, length_differences = model.model.diffusion_model.double_blocks[0].comfy_attention, []

    def record_length_difference(query, key, *args, **kwargs):
        length_differences.append(key.shape[-2] - query.shape[-2])
        return comfy_attention.attention_pytorch(query, key, *args, **kwargs)

    preference.function, preference.method = record_length_difference, "comfy_kitchen_sol"
    sample_masked(call_node(FastSampling, model=model), clip)
    assert set(length_differences) == {0}


@NEEDS_KERNEL_SELECTION
@EACH_PATCH
def test_chained_override_keeps_its_container_function(node, widgets):
    model, clip, _ = build_random_checkpoint("kontext")
    expected, entry_points = sample_masked(call_node(node, model=model, **widgets), clip), set()

    def override_attention(backend, *args, **kwargs):
        entry_points.add("tensors")
        return backend(*args, **kwargs)

    def handle_containers(*args, **kwargs):
        entry_points.add("containers")
        return comfy_attention.attention_pytorch(*(container.take() for container in args[:3]), *args[3:], **kwargs)

    override_attention.container_function = handle_containers
    model.model_options["transformer_options"][ATTENTION_OVERRIDE_KEY] = override_attention
    assert torch.allclose(sample_masked(call_node(node, model=model, **widgets), clip), expected, atol=1e-5)
    assert entry_points == {"containers"}


def test_fast_sampling_computes_all_tokens_with_seamless_tiling(caplog):
    model, clip, _ = build_random_checkpoint("kontext")
    tiled_model = apply_seamless_tiling(model)
    assert sample_masked(call_node(FastSampling, model=tiled_model), clip).equal(sample_masked(tiled_model, clip))
    assert "SeamlessTiling" in caplog.text


def test_value_injection_rejects_seamless_tiling():
    model, clip, _ = build_random_checkpoint("kontext")
    inputs = dict.fromkeys(("source", "positive", "negative"), encode_text(clip, ""))
    inputs |= {"model": apply_seamless_tiling(model), "latent": {"samples": torch.randn(1, 16, 8, 8)}}
    with pytest.raises(ValueError, match="Value injection cannot work with SeamlessTiling"):
        sample_edited_latent(inputs, steps=2, editor="value_injection")


def test_seamless_tiling_applied_after_a_patch_is_rejected():
    model, clip, _ = build_random_checkpoint("kontext")
    tiled_model = apply_seamless_tiling(call_node(BlockCausalAttention, model=model, views=1))
    with pytest.raises(ValueError, match="Block Causal Attention cannot work with SeamlessTiling"):
        sample_masked(tiled_model, clip)
