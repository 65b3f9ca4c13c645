"""Token layouts and attention interception on every transformer family."""

import pytest
import torch

from easel.attention.intercept import intercept_attention
from easel.families.conditioning import encode_text
from easel.families.family import FLUX, FLUX2, QWEN, Z_IMAGE, detect_family
from easel.families.token_layout import TokenLayout
from easel.harness.calls import call_node
from easel.harness.editing_models import EDITING_MODELS, get_skip_reason
from easel.harness.masked_runs import get_components
from easel.harness.reference_prompts import attach_references
from easel.nodes.patches import BlockCausalAttention
from easel.samplers.seeded import sample_latent

FAMILIES = {"klein": FLUX2, "flux2": FLUX2, "kontext": FLUX, "qwen": QWEN, "z_image": Z_IMAGE}


def get_checkpoint(name):
    if name in EDITING_MODELS and (reason := get_skip_reason(name)):
        pytest.skip(reason)
    return get_components(name)


def make_latents(name, batch_size, grid_height, grid_width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return get_checkpoint(name)[2].encode(
        torch.rand(batch_size, 16 * grid_height, 16 * grid_width, 3, generator=generator)
    )


def make_references(name):
    sizes = {"z_image": [], "moss": [(3, 5), (3, 5)]}.get(name, [(2, 4), (4, 2)])  # MOSS does not pass their shapes
    return [make_latents(name, 1, *size, seed=seed) for seed, size in enumerate(sizes, 1)]


def denoise_latent(name, model, latent, references):
    prompt = attach_references(model, encode_text(get_checkpoint(name)[1], "a"), references)
    with torch.inference_mode():
        return sample_latent(model, (prompt, prompt), {"samples": latent}, torch.tensor([0.5, 0]), 1, "euler", 0)


def record_attention_calls(name, latent, references):
    """Denoise `latent` with a pass-through handler, and return the result and the handler's calls."""
    model, calls = get_checkpoint(name)[0].clone(), []
    intercept_attention(model, "Test", lambda call: calls.append(call) or call.attend(call.query, call.key, call.value))
    return denoise_latent(name, model, latent, references), calls


@pytest.mark.parametrize("name", FAMILIES)
def test_family_is_detected(name):
    assert detect_family(get_checkpoint(name)[0].model.diffusion_model) is FAMILIES[name]


@pytest.mark.parametrize("name", [*FAMILIES, *EDITING_MODELS])
def test_handler_receives_the_token_range_of_the_image_and_each_reference(name):
    latents = [make_latents(name, 1, 3, 5), *make_references(name)]
    result, calls = record_attention_calls(name, latents[0], latents[1:])
    assert result.equal(denoise_latent(name, get_checkpoint(name)[0], latents[0], latents[1:]))
    assert [call.layer_index for call in calls] == [0, 1]

    token_ranges = [(calls[0].image_slice, calls[0].grid), *calls[0].references]
    assert len(token_ranges) == len(latents)
    for index, (token_slice, grid) in enumerate(token_ranges):
        perturbed = [latent.clone() for latent in latents]
        perturbed[index][..., -1, 0] += 5  # the bottom-left token
        _, perturbed_calls = record_attention_calls(name, perturbed[0], perturbed[1:])
        squared_difference = (perturbed_calls[0].value - calls[0].value).square().movedim(-2, 0).flatten(1).sum(1)
        assert token_slice.stop - token_slice.start == grid.height * grid.width
        assert squared_difference.argmax() == token_slice.stop - grid.width


@pytest.mark.parametrize(
    "name", ["klein", "kontext", "qwen", "z_image", "qwen21", "ideogram", "flux3", "moss", "fibo2"]
)
def test_view_attends_only_to_earlier_views(name):
    base_model, references, views = get_checkpoint(name)[0], make_references(name), make_latents(name, 3, 3, 5)
    model = call_node(BlockCausalAttention, model=base_model, views=3)
    result, perturbed = denoise_latent(name, model, views, references), views.clone()
    perturbed[1] += 1
    is_changed = (denoise_latent(name, model, perturbed, references) != result).flatten(1).any(1)
    assert is_changed.tolist() == [False, True, True]
    assert torch.allclose(result[0], denoise_latent(name, base_model, views, references)[0], atol=1e-5)


def test_block_causal_attention_rejects_a_model_without_batches():
    with pytest.raises(ValueError, match="Block Causal Attention.*MiniMax H3 Image"):
        call_node(BlockCausalAttention, model=get_checkpoint("h3")[0], views=2)


def test_layered_qwen_latent_is_rejected():
    with pytest.raises(ValueError, match="several frames or layers"):
        record_attention_calls("qwen", make_latents("qwen", 1, 2, 2).repeat(1, 1, 2, 1, 1), [])


def test_z_image_with_references_is_rejected():
    network, latent = get_checkpoint("z_image")[0].model.diffusion_model, make_latents("z_image", 1, 2, 2)
    with pytest.raises(ValueError, match="Z-Image.*reference latents"):
        TokenLayout.from_inputs(network, latent, torch.zeros(1, 8, 32), {"ref_latents": [latent]})
