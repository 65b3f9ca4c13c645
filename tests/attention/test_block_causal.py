"""Block Causal Attention on SD2 and Flux, against dense masked attention and with other patches."""

from functools import partial

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.supported_models
import pytest
import torch
from comfy.ldm.modules import attention as backends
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_hypertile import HyperTile
from comfy_extras.nodes_model_downscale import PatchModelAddDownscale
from comfy_extras.nodes_pag import PerturbedAttentionGuidance
from comfy_extras.nodes_tomesd import TomePatchModel

from easel.attention.cross_view import attend_across_views
from easel.attention.intercept import AttentionInterceptor
from easel.attention.override import ATTENTION_OVERRIDE_KEY
from easel.families.token_layout import TokenLayout
from easel.harness.calls import call_node
from easel.harness.dense_attention import build_block_attention_mask, compute_dense_attention
from easel.harness.miniature.loading import build_model
from easel.harness.random_models import build_random_model
from easel.nodes.patches import BlockCausalAttention

TEXT_LENGTH = 7  # differs from every image's token count, so it identifies cross-attention calls
EACH_FAMILY = pytest.mark.parametrize("family", ["sd2", "flux"])


@pytest.fixture(scope="module")
def models():
    return {family: build_random_model(family, inpainting=False) for family in ("sd2", "flux")}


def denoise_latents(model, latents, steps=1):
    """Sample from `latents` with ComfyUI's sampler, CFG and zero noise."""
    generator, context_dim = torch.Generator().manual_seed(0), 4096 if latents.shape[1] == 16 else 1024
    positive, negative = (
        [[torch.randn(1, TEXT_LENGTH, context_dim, generator=generator), {"pooled_output": torch.ones(1, 768)}]]
        for _ in "+-"
    )
    sampler, sigmas = comfy.samplers.sampler_object("euler"), torch.linspace(0.5, 0, steps + 1)
    with torch.inference_mode():
        return comfy.sample.sample_custom(
            model, 0 * latents, 2.0, sampler, sigmas, positive, negative, latents, disable_pbar=True
        )


def make_latents(family, batch_size, height=8, width=12):
    return torch.randn(batch_size, 16 if family == "flux" else 4, height, width)


def apply_block_causal(model, views, mode="causal"):
    return call_node(BlockCausalAttention, model=model, views=views, mode=mode)


def attach_dense_comparison(model, views, causal, text_length):
    """Return a clone of `model`, and a list that records each call's maximum difference from dense masked attention."""
    model, differences = model.clone(), []

    def compare_attention(override, backend, query, key, value, heads, **kwargs):
        if key.shape[-2] == TEXT_LENGTH:
            expected = backend(query, key, value, heads, **kwargs)
        else:
            mask = build_block_attention_mask(views, key.shape[-2], causal, text_length).to(query)
            expected = compute_dense_attention(backend, [query, key, value], heads, views, mask, **kwargs)
        output = override(backend, query, key, value, heads, **kwargs)
        differences.append((output - expected).abs().max())
        return output

    def apply_model(executor, x, sigma, concat, context, control, options, **kwargs):
        options = {**options, ATTENTION_OVERRIDE_KEY: partial(compare_attention, options[ATTENTION_OVERRIDE_KEY])}
        return executor(x, sigma, concat, context, control, options, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "dense", apply_model)
    return model, differences


@EACH_FAMILY
@pytest.mark.parametrize("mode", ["causal", "full"])
@pytest.mark.parametrize(("views", "scene_count"), [(3, 2), (8, 1)])
def test_output_equals_dense_masked_attention(models, family, mode, views, scene_count):
    model, latents = models[family], make_latents(family, views * scene_count)
    text_length = TEXT_LENGTH * (family == "flux")
    compared_model, differences = attach_dense_comparison(
        apply_block_causal(model, views, mode), views, mode == "causal", text_length
    )
    result = denoise_latents(compared_model, latents)
    assert max(differences) < 1e-5
    assert (result - denoise_latents(model, latents)).abs().max() > 1e-3


@EACH_FAMILY
def test_view_is_bit_identical_when_a_later_view_or_another_scene_changes(models, family):
    model, latents = apply_block_causal(models[family], 3), make_latents(family, 6)
    perturbed = latents.clone()
    perturbed[1] += torch.randn_like(perturbed[1])
    pairs = zip(denoise_latents(model, latents, 2), denoise_latents(model, perturbed, 2), strict=True)
    assert [torch.equal(*pair) for pair in pairs] == [True, False, False, True, True, True]


@EACH_FAMILY
def test_cond_and_uncond_in_separate_calls_give_the_same_result(models, family, monkeypatch):
    model, latents, batch_sizes = apply_block_causal(models[family], 2), make_latents(family, 4), []
    model.add_wrapper_with_key(
        WrappersMP.APPLY_MODEL,
        "spy",
        lambda executor, x, *args, **kwargs: batch_sizes.append(len(x)) or executor(x, *args, **kwargs),
    )
    batched_result = denoise_latents(model, latents)
    monkeypatch.setattr(
        model.model, "memory_required", lambda shape, **_: 1e18 if batch_sizes[1:] or shape[0] > 4 else 0
    )
    unbatched_result = denoise_latents(model, latents)
    assert batch_sizes == [8, 4, 4]
    assert torch.allclose(batched_result, unbatched_result, atol=1e-5)


@pytest.mark.parametrize("name", ["attention_basic", "attention_split", "attention_sub_quad", "attention_pytorch"])
def test_existing_attention_backend_override_is_used(models, name):
    model, latents, key_lengths = models["sd2"].clone(), make_latents("sd2", 2), set()

    def choose_backend(_, query, key, *args, **kwargs):
        key_lengths.add(key.shape[1])
        return getattr(backends, name)(query, key, *args, **kwargs)

    model.model_options["transformer_options"][ATTENTION_OVERRIDE_KEY] = choose_backend
    assert torch.allclose(
        denoise_latents(apply_block_causal(model, 2), latents),
        denoise_latents(apply_block_causal(models["sd2"], 2), latents),
        atol=1e-4,
    )
    assert key_lengths == {TEXT_LENGTH, 24, 48, 96, 192}


@EACH_FAMILY
def test_gradients_propagate_only_to_earlier_views(models, family):
    network, latents = models[family].model.diffusion_model, make_latents(family, 3).requires_grad_()
    is_flux = family == "flux"
    token_layout = TokenLayout((4, 6)) if is_flux else None
    options = AttentionInterceptor({}, "Test", partial(attend_across_views, views=3, causal=True), token_layout).options
    extras = {"y": torch.ones(3, 768), "guidance": torch.ones(3)} if is_flux else {}
    context = torch.randn(3, TEXT_LENGTH, 4096 if is_flux else 1024)
    with torch.autograd.graph.allow_mutation_on_saved_tensors(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy.model_management, "in_training", True, raising=False)
        output = network(latents, torch.ones(3), context, transformer_options=options, **extras)
        (gradient,) = torch.autograd.grad(output[1].square().sum(), latents)
    assert gradient.flatten(1).any(1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "apply_other_patch",
    [
        lambda model: call_node(
            PatchModelAddDownscale, model=model, block_number=1, downscale_factor=1.5, end_percent=1.0
        ),
        lambda model: call_node(TomePatchModel, model=model),
        lambda model: call_node(PerturbedAttentionGuidance, model=model),
    ],
    ids=["Deep Shrink", "ToMe", "PAG"],
)
@pytest.mark.parametrize("block_causal_first", [True, False])
def test_causality_holds_on_an_odd_sized_latent_with_other_patches(models, apply_other_patch, block_causal_first):
    model = (
        apply_other_patch(apply_block_causal(models["sd2"], 2))
        if block_causal_first
        else apply_block_causal(apply_other_patch(models["sd2"]), 2)
    )
    latents, results = make_latents("sd2", 2, 16, 21), []
    for perturbed_index in (None, 0, 1):
        torch.manual_seed(0)  # ToMe draws from the global generator
        results.append(
            denoise_latents(
                model, latents + torch.tensor([perturbed_index == 0, perturbed_index == 1]).view(2, 1, 1, 1)
            )
        )
    assert not torch.equal(results[0][1], results[1][1])
    assert torch.equal(results[0][0], results[2][0])


def test_hypertile_is_rejected(models):
    model = call_node(HyperTile, model=apply_block_causal(models["sd2"], 2), tile_size=32, swap_size=1)
    with pytest.raises(ValueError, match="HyperTile"):
        denoise_latents(model, make_latents("sd2", 2, 16, 16))


def test_batch_size_must_be_a_multiple_of_views_before_cfg_doubles_it(models):
    with pytest.raises(ValueError, match="2 views, but the latent batch size is 3"):
        denoise_latents(apply_block_causal(models["sd2"], 2), make_latents("sd2", 3))


def test_two_cross_view_patches_are_rejected(models):
    with pytest.raises(ValueError, match="both rearrange self-attention"):
        denoise_latents(apply_block_causal(apply_block_causal(models["sd2"], 2), 2), make_latents("sd2", 2))


def test_model_with_all_self_attention_replaced_is_rejected(models):
    model = apply_block_causal(models["sd2"], 2)
    for block_type in ("input", "middle", "output"):
        for block_index in range(4):
            model.set_model_attn1_replace(lambda query, key, value, options: value, block_type, block_index)
    with pytest.raises(ValueError, match="cannot act"):
        denoise_latents(model, make_latents("sd2", 2))


def test_architecture_with_unknown_token_order_is_rejected():
    unet_config = {
        "input_size": None,
        "patch_size": 2,
        "in_channels": 16,
        "depth": 1,
        "num_patches": 16,
        "pos_embed_max_size": 4,
    }
    with pytest.raises(ValueError, match="cannot act on OpenAISignatureMMDITWrapper"):
        apply_block_causal(build_model(comfy.supported_models.SD3(unet_config)), 2)


def test_patch_does_not_modify_the_original_model(models):
    latents = make_latents("sd2", 2)
    expected = denoise_latents(models["sd2"], latents)
    denoise_latents(apply_block_causal(models["sd2"], 2), latents)
    assert torch.equal(denoise_latents(models["sd2"], latents), expected)
