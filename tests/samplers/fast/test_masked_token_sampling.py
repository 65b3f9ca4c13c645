"""Masked-token sampling with a KV cache, on transformers with random weights."""

import math
from itertools import product

import comfy.hooks
import comfy.model_management
import comfy.sampler_helpers
import comfy.samplers
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy.ops import manual_cast
from comfy.patcher_extension import WrappersMP
from comfy_extras import nodes_custom_sampler, nodes_model_patch
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT, SkipLayerGuidanceDiTSimple
from hypothesis import given
from hypothesis import strategies as st

from easel.attention.kv_cache import CachedForwardPass
from easel.attention.override import ATTENTION_OVERRIDE_KEY
from easel.harness.calls import call_node
from easel.harness.devices import CPU, GPU, get_simulated_device, simulate_gpu
from easel.harness.editing_models import EDITING_MODELS, get_skip_reason
from easel.harness.instruction_models import build_random_checkpoint
from easel.harness.masked_runs import HEIGHT, WIDTH, build_components, get_components, sample_masked
from easel.harness.random_models import randomize_weights
from easel.harness.token_counter import attach_query_counter
from easel.nodes.patches import BlockCausalAttention, FastSampling
from easel.samplers.fast import masked_token_sampling, memory, monitoring, patch
from easel.samplers.fast.cache_schedule import CacheRefreshSchedule, compute_refresh_sigmas
from easel.samplers.fast.masked_token_sampling import compute_token_mask

IMAGE_TOKEN_COUNT = 9 * 11
SEQUENCE_LENGTH = 8 + 2 * IMAGE_TOKEN_COUNT  # text, image and one reference


def get_model(name):
    if name in EDITING_MODELS and (reason := get_skip_reason(name)):
        pytest.skip(reason)
    return get_components(name)[0]


def enable_fast_sampling(model):
    return call_node(FastSampling, model=model)


@pytest.fixture(autouse=True)
def unlimited_drift(monkeypatch):
    """No backoff, which random weights would trigger."""
    monkeypatch.setattr(monitoring, "MAX_DRIFT", math.inf)


@pytest.fixture
def per_step_refresh(monkeypatch):
    """A refresh at every step. The cache is then never stale, so a masked-token pass must equal a full pass."""
    monkeypatch.setattr(CacheRefreshSchedule, "find_refresh_sigma", lambda _, sigma: sigma)
    monkeypatch.setattr(masked_token_sampling, "SIGMA_EPSILON", 0)  # or the full pass's prediction would be returned


def assert_exact_with_fewer_tokens(name, model=None, packed_passes_per_step=1, **settings):
    model, token_counts = model or get_model(name), []
    fast_model = enable_fast_sampling(model)

    def record_token_count(executor, x, *args, **kwargs):
        token_counts.append(x.shape[-2:].numel())
        return executor(x, *args, **kwargs)

    fast_model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "count", record_token_count)
    result = sample_masked(name, fast_model, **settings)
    assert torch.allclose(result, sample_masked(name, model, **settings), atol=1e-4)
    assert sum(count < max(token_counts) / 4 for count in token_counts) >= packed_passes_per_step * settings.get(
        "steps", 4
    )


@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from([1, 2]), st.integers(0, 2**31))
def test_token_mask_is_the_masked_tokens_dilated_by_the_margin(height, width, patch_size, seed):
    mask = torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(seed)).sub(0.995).clamp(min=0)
    token_mask, masked_indices = compute_token_mask(mask, patch_size, 1), mask.nonzero()[:, 2:] // patch_size
    assert token_mask.shape == (-(-height // patch_size), -(-width // patch_size))
    for index in torch.ones_like(token_mask).nonzero():
        assert token_mask[tuple(index)] == ((masked_indices - index).abs().amax(1) <= 1).any()


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=50), st.integers(1, 8))
def test_every_sigma_is_within_one_bin_width_of_a_refresh(sigmas, bin_count):
    refresh_sigmas = compute_refresh_sigmas([*sorted(sigmas, reverse=True), 0], bin_count)
    bin_width = (max(sigmas) - min(sigmas)) / bin_count
    assert len(refresh_sigmas) <= bin_count
    for sigma in sigmas:
        assert min(abs(sigma - refresh_sigma) for refresh_sigma in refresh_sigmas) <= bin_width + 1e-9


@pytest.mark.parametrize(
    ("name", "method"), [*product(["klein", "qwen"], ["index", "index_timestep_zero"]), ("kontext", "offset")]
)
def test_result_is_exact_with_a_fresh_cache(per_step_refresh, name, method):
    assert_exact_with_fewer_tokens(name, batch_size=2, reference_latents_method=method)


@pytest.mark.parametrize("name", [*EDITING_MODELS, "z_image"])
def test_result_is_exact_with_a_fresh_cache_on_every_family(per_step_refresh, name):
    assert_exact_with_fewer_tokens(name, **({"steps": 6, "cfg": 1.0} if name == "h3" else {"batch_size": 2}))


@pytest.mark.parametrize("method", ["index", "index_timestep_zero"])
def test_result_is_exact_with_moss_references_in_the_sequence(per_step_refresh, method):
    assert_exact_with_fewer_tokens("moss", reference_latents_method=method)


@pytest.mark.parametrize("name", [*EDITING_MODELS, "klein", "qwen", "z_image"])
def test_packed_tokens_need_their_recorded_positions(per_step_refresh, monkeypatch, name):
    monkeypatch.setattr(CachedForwardPass, "restore_positions", lambda _, block: block.rotary_table)
    settings = {"steps": 6, "cfg": 1.0}
    result = sample_masked(name, enable_fast_sampling(get_model(name)), **settings)
    assert not torch.allclose(result, sample_masked(name, **settings), atol=1e-4)


def test_qwen21_computes_its_prefix_once():
    model, query_counts = attach_query_counter(get_model("qwen21"))
    sample_masked("qwen21", enable_fast_sampling(model), steps=25, cfg=1.0)
    layer_count, masked_count, prefix_count = 2, 2 * 2, 8 + IMAGE_TOKEN_COUNT
    # Each packed pass has one placeholder text token, and so does the second full pass.
    assert sum(query_counts) == layer_count * (prefix_count + 2 * IMAGE_TOKEN_COUNT + 1 + 11 * (masked_count + 1))


def test_refresh_that_reuses_the_causal_prefix_is_exact(per_step_refresh):
    result = sample_masked("qwen21", enable_fast_sampling(get_model("qwen21")), batch_size=2)
    assert torch.allclose(result, sample_masked("qwen21", batch_size=2), atol=1e-4)


@pytest.mark.parametrize("error_call_index", [0, 1])
def test_no_hook_remains_after_an_error_in_a_full_or_packed_pass(error_call_index):
    model, calls = enable_fast_sampling(get_model("klein")), []

    def fail_in_one_pass(backend, *args, **kwargs):
        calls.append(None)
        if len(calls) > 2 * error_call_index:
            raise comfy.model_management.InterruptProcessingException
        return backend(*args, **kwargs)

    model.model_options["transformer_options"][ATTENTION_OVERRIDE_KEY] = fail_in_one_pass
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample_masked("klein", model)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.model.modules())


@pytest.mark.parametrize(("name", "steps"), [("klein", 8), ("klein", 20), ("qwen21", 25), ("h3", 6)])
def test_persistent_drift_ends_in_the_exact_result(monkeypatch, name, steps):
    monkeypatch.setattr(monitoring, "MAX_DRIFT", 1e-9)
    result = sample_masked(name, enable_fast_sampling(get_model(name)), steps=steps, cfg=1.0)
    assert torch.equal(result, sample_masked(name, steps=steps, cfg=1.0))


def test_restart_rewinds_a_scheduled_lora(monkeypatch):
    model, keyframes = get_model("qwen"), comfy.hooks.HookKeyframeGroup()
    layer_name = "diffusion_model.transformer_blocks.0.attn.to_v"
    hooks = comfy.hooks.create_hook_lora(
        {f"{layer_name}.diff": torch.randn_like(model.model_state_dict()[f"{layer_name}.weight"])}, 1, 0
    )
    for strength, start_percent in ((1.0, 0.0), (0.0, 0.2)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, start_percent))
    hooks.set_keyframes_on_hooks(keyframes)
    monkeypatch.setattr(monitoring, "MAX_DRIFT", 1e-9)
    expected = sample_masked("qwen", model.clone(), steps=20, hooks=hooks)
    assert not torch.allclose(expected, sample_masked("qwen", model.clone(), steps=20), atol=1e-3)
    assert torch.equal(sample_masked("qwen", enable_fast_sampling(model), steps=20, hooks=hooks), expected)


@pytest.mark.parametrize(("mask_range", "max_drift"), [((0, WIDTH), math.inf), ((48, 80), 1e-9)])
def test_qwen21s_prefix_cache_gets_its_prompts_in_order(monkeypatch, mask_range, max_drift):
    model, settings = get_model("qwen21"), {"steps": 25, "mask_range": mask_range}
    monkeypatch.setattr(monitoring, "MAX_DRIFT", max_drift)
    monkeypatch.setattr(comfy.samplers, "can_concat_cond", lambda first, second: first is second)
    result = sample_masked("qwen21", enable_fast_sampling(model), **settings)
    assert torch.allclose(result, sample_masked("qwen21", **settings), atol=0.5)


def test_negative_prompt_that_skips_a_block_is_cached(per_step_refresh):
    widgets = {"double_layers": "", "single_layers": "0", "start_percent": 0.0, "end_percent": 0.6}
    model = call_node(SkipLayerGuidanceDiTSimple, model=get_model("klein"), **widgets)
    assert_exact_with_fewer_tokens("klein", model, packed_passes_per_step=2)


def test_second_model_without_a_prompt_is_supported(per_step_refresh):
    model = get_model("ideogram")
    latent, mask = torch.randn(1, 128, 9, 11), torch.nn.functional.pad(torch.ones(1, 2, 2), (4, 5, 3, 4))
    inputs = {"positive": [[torch.randn(1, 8, 32), {}]], "cfg": 3.0, "model_negative": build_components("ideogram")[0]}
    args = torch.randn_like(latent), latent, comfy.samplers.sampler_object("euler"), torch.linspace(1, 0, 5), mask
    with torch.inference_mode():
        result, expected = (
            call_node(nodes_custom_sampler.DualModelGuider, model=patched, **inputs).sample(*args, seed=0)
            for patched in (enable_fast_sampling(model), model)
        )
    assert torch.allclose(result, expected, atol=1e-4)


def test_result_is_approximate_with_a_stale_cache():
    result = sample_masked("klein", enable_fast_sampling(get_model("klein")))
    assert not torch.allclose(result, sample_masked("klein"), atol=1e-4)


@pytest.mark.parametrize(
    ("method", "reference_token_count"), [("index", IMAGE_TOKEN_COUNT), ("index_timestep_zero", 0)]
)
def test_four_steps_take_one_full_pass_and_recompute_references_in_the_last(method, reference_token_count):
    model, query_counts = attach_query_counter(get_model("qwen"))
    sample_masked("qwen", enable_fast_sampling(model), cfg=1.0, reference_latents_method=method)
    masked_count, widened_count = 2 * 2, 4 * 4
    counts_per_pass = query_counts[:: len(model.model.diffusion_model.transformer_blocks)]
    assert counts_per_pass == [SEQUENCE_LENGTH, *[masked_count] * 3, widened_count + reference_token_count]


def test_result_is_independent_of_the_masked_content():
    model = enable_fast_sampling(get_model("klein"))
    assert torch.equal(sample_masked("klein", model, masked_value=0), sample_masked("klein", model, masked_value=1))


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("qwen", {"attention_mask": torch.linspace(-3, 0, 8)[None]}),
        ("moss", {"context_attention_bias": torch.linspace(-3, 3, 8)[None]}),
        ("ideogram", {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1]])}),
    ],
)
def test_text_attention_mask_is_applied(per_step_refresh, name, extras):
    assert_exact_with_fewer_tokens(name, **extras)
    assert not torch.allclose(sample_masked(name, **extras), sample_masked(name), atol=1e-4)


def test_full_attention_mask_is_applied(per_step_refresh):
    model, mask = get_model("kontext").clone(), -3 * torch.rand(1, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    # ComfyUI sizes a conditioning's mask without the references, so the mask is passed directly to the network.
    model.add_wrapper_with_key(
        WrappersMP.DIFFUSION_MODEL,
        "mask",
        lambda executor, *args, **kwargs: executor(*args, **kwargs | {"attention_mask": mask}),
    )
    assert_exact_with_fewer_tokens("kontext", model, cfg=1.0)


@pytest.mark.parametrize("name", ["klein", "qwen21"])
def test_lora_is_applied(per_step_refresh, name):
    model = get_model(name).clone()
    weights = {
        key: weight for key, weight in model.model_state_dict().items() if "blocks.0" in key and weight.ndim == 2
    }
    model.add_patches({key: ("diff", (0.05 * torch.randn_like(weight),)) for key, weight in weights.items()})
    assert_exact_with_fewer_tokens(name, model)
    assert not torch.allclose(sample_masked(name, model), sample_masked(name), atol=0.01)


def test_controlnet_residuals_are_applied(per_step_refresh):
    model = get_model("klein").clone()
    residual = torch.randn(1, IMAGE_TOKEN_COUNT, model.model.diffusion_model.hidden_size)

    def inject_residuals(executor, x, sigma, concat, prompt, _, *args, **kwargs):
        return executor(x, sigma, concat, prompt, {"input": [residual], "output": [None, residual]}, *args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "control", inject_residuals)
    assert_exact_with_fewer_tokens("klein", model)
    assert not torch.allclose(sample_masked("klein", model), sample_masked("klein"), atol=0.1)


def apply_control_patch(name, network, **widgets):
    randomize_weights(network.requires_grad_(False))
    inputs = {"model": get_model(name), "model_patch": ModelPatcher(network, CPU, CPU), "vae": get_components(name)[2]}
    hint = torch.rand(1, HEIGHT, WIDTH, 3)
    return call_node(nodes_model_patch.QwenImageDiffsynthControlnet, **inputs, image=hint, **widgets)


def test_diffsynth_controlnet_is_applied(per_step_refresh):
    width = get_model("qwen").model.diffusion_model.inner_dim
    network = nodes_model_patch.QwenImageBlockWiseControlNet(2, dim=width, operations=manual_cast)
    model = apply_control_patch("qwen", network)
    assert_exact_with_fewer_tokens("qwen", model)
    assert not torch.allclose(sample_masked("qwen", model), sample_masked("qwen"), atol=0.01)


@pytest.mark.parametrize("start_percent", [0.0, 0.4])
def test_fun_controlnet_is_applied(per_step_refresh, start_percent):
    qwen21 = pytest.importorskip("comfy.ldm.qwen_image21.model", reason="this ComfyUI has no qwen21")
    network = qwen21.QwenImage21FunControl(2, inner_dim=64, attention_head_dim=32, operations=manual_cast)
    model = apply_control_patch("qwen21", network, start_percent=start_percent)
    assert_exact_with_fewer_tokens("qwen21", model)
    assert not torch.allclose(sample_masked("qwen21", model), sample_masked("qwen21"), atol=0.01)


@pytest.mark.parametrize("has_fixed_length", [False, True])
def test_patch_that_uses_token_positions_disables_the_cache_with_a_warning(has_fixed_length, caplog):
    def add_token_index(args, extras):
        output = extras["original_block"](args)
        token_count = 2 * IMAGE_TOKEN_COUNT if has_fixed_length else output["img"].shape[1]
        return output | {
            "img": output["img"]
            + torch.arange(token_count)[:, None] * torch.linspace(-0.1, 0.1, output["img"].shape[2])
        }

    model = get_model("klein").clone()
    model.set_model_patch_replace(add_token_index, "dit", "double_block", 0)
    assert torch.equal(sample_masked("klein", enable_fast_sampling(model)), sample_masked("klein", model))
    assert "needs the whole image" in caplog.text


def test_call_that_skips_blocks_bypasses_the_cache(per_step_refresh):
    widgets = {"double_layers": "0", "single_layers": "", "start_percent": 0.0, "end_percent": 1.0}
    assert_exact_with_fewer_tokens("klein", call_node(SkipLayerGuidanceDiT, model=get_model("klein"), **widgets))


def test_result_is_independent_of_conditioning_batching(monkeypatch):
    model, calls = get_model("klein").clone(), []

    def split_batch_on_odd_steps(executor, *args):
        calls.append(None)
        with monkeypatch.context() as context:
            context.setattr(model.model, "memory_required", lambda *_, **__: len(calls) % 2 * 1e15)
            return executor(*args)

    model.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, "batching", split_batch_on_odd_steps)
    expected = sample_masked("klein", enable_fast_sampling(get_model("klein")))
    assert torch.allclose(sample_masked("klein", enable_fast_sampling(model)), expected, atol=1e-4)


@pytest.mark.parametrize(("node", "widgets"), [(BlockCausalAttention, {"views": 1}), (EasyCacheNode, {})])
def test_full_sequence_patch_disables_the_cache_with_a_warning(node, widgets, caplog):
    model = call_node(node, model=get_model("klein"), **widgets)
    assert torch.equal(sample_masked("klein", enable_fast_sampling(model)), sample_masked("klein", model))
    assert "cannot skip unmasked tokens" in caplog.text


def test_large_mask_disables_the_cache():
    result = sample_masked("qwen", enable_fast_sampling(get_model("qwen")), mask_range=(0, WIDTH))
    assert torch.equal(result, sample_masked("qwen", mask_range=(0, WIDTH)))


@pytest.mark.parametrize("cfg", [1.0, 2.0])
def test_reserved_memory_matches_the_cache_size(monkeypatch, cfg):
    requested_bytes, cached_bytes = [], []
    original_load, original_copy = comfy.model_management.load_models_gpu, CachedForwardPass.copy_to_cache_device

    def record_request(*args, **kwargs):
        requested_bytes.append(kwargs["minimum_memory_required"])
        return original_load(*args)

    def record_copy(self, tokens):
        cached = original_copy(self, tokens)
        cached_bytes.append(cached.untyped_storage().nbytes() * (cached.ndim == 4))  # without the rotary rows
        return cached

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", record_request)
    monkeypatch.setattr(CachedForwardPass, "copy_to_cache_device", record_copy)
    model = get_model("klein")
    sample_masked("klein", model, cfg=cfg)
    sample_masked("klein", enable_fast_sampling(model), cfg=cfg)
    cache_bytes = sum(cached_bytes)
    bytes_per_column = model.model.memory_required([1, 128, HEIGHT // 16, 1])
    assert cache_bytes <= requested_bytes[1] - requested_bytes[0] + 1 < cache_bytes + bytes_per_column + 1


@pytest.mark.parametrize("name", [*EDITING_MODELS, "qwen", "z_image"])
def test_cache_size_estimate_is_an_upper_bound_within_a_factor_of_two(monkeypatch, name):
    estimates, layer_bytes, original_store = [], {}, CachedForwardPass.store_layer

    def record_layer(self, block, key, value, mask):
        layer_bytes[block.index] = key.nbytes + value.nbytes
        original_store(self, block, key, value, mask)

    monkeypatch.setattr(CachedForwardPass, "store_layer", record_layer)
    monkeypatch.setattr(patch, "select_cache_device", lambda size_bytes, device: estimates.append(size_bytes) or device)
    sample_masked(name, enable_fast_sampling(get_model(name)), steps=6, cfg=1.0)
    assert sum(layer_bytes.values()) <= estimates[0] < 2 * sum(layer_bytes.values())


@pytest.mark.parametrize(("gpu_bytes", "expected_device"), [(1e12, GPU), (1e3, CPU)])
def test_cache_is_offloaded_to_the_cpu_only_if_it_exceeds_gpu_memory(monkeypatch, gpu_bytes, expected_device):
    expected = sample_masked("klein", enable_fast_sampling(get_model("klein")))
    cache_devices, original_copy = set(), CachedForwardPass.copy_to_cache_device

    def record_device(self, tokens):
        cache_devices.add(get_simulated_device(cached := original_copy(self, tokens)))
        return cached

    monkeypatch.setattr(memory, "get_total_memory", lambda _: gpu_bytes)
    monkeypatch.setattr(CachedForwardPass, "copy_to_cache_device", record_device)
    with simulate_gpu():
        checkpoint = build_random_checkpoint("klein")
        result = sample_masked("klein", enable_fast_sampling(checkpoint[0]), components=checkpoint)
    assert cache_devices == {expected_device}
    assert torch.allclose(result, expected, atol=1e-4)


def test_insufficient_memory_disables_the_cache_with_a_warning(monkeypatch, caplog):
    for name in ("get_total_memory", "get_free_memory"):
        monkeypatch.setattr(memory, name, lambda _: 1e3)
    assert torch.equal(sample_masked("klein", enable_fast_sampling(get_model("klein"))), sample_masked("klein"))
    assert "exceeds the available memory" in caplog.text


def test_existing_attention_override_is_called_and_preserved():
    model, query_counts = attach_query_counter(get_model("klein"))
    override = model.model_options["transformer_options"][ATTENTION_OVERRIDE_KEY]
    sample_masked("klein", fast_model := enable_fast_sampling(model))
    assert query_counts
    assert fast_model.model_options["transformer_options"] == {ATTENTION_OVERRIDE_KEY: override}
