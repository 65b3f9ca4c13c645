"""Each editor's layer outputs, compared with its paper's definition computed from explicit attention maps."""

from collections import defaultdict
from contextlib import ExitStack

import pytest
import torch
from comfy.ldm.modules.attention import BasicTransformerBlock
from einops import rearrange
from torch.nn import functional

from easel.harness.calls import call_node
from easel.harness.editing import run_inversion, sample_edited_latent
from easel.harness.random_models import build_random_model
from easel.nodes.edit.editing import EditPrompts
from easel.tests.samplers.freeinv.conftest import compute_max_error

LAYER_COUNT, HEAD_COUNT, STEP_COUNT = 16, 8, 5
LATENT_SHAPE = (4, 16, 16)
KEYFRAMES_BY_STEP = [[0, 8, 16], [3, 11]]  # of 18 frames


@pytest.fixture(scope="module")
def job(miniature):
    """An edit on a narrow U-Net with all of SD1.5's layers, so that the papers' layer indices apply."""
    model = build_random_model("sd15", inpainting=False, narrow=False, model_channels=32, context_dim=64)
    texts = {"source_text": "a ball on a floor", "edited_text": "a red cube on a checked floor"}
    source, positive = call_node(EditPrompts, clip=miniature.clip, **texts)
    latent = {"samples": torch.randn(1, *LATENT_SHAPE, generator=torch.Generator().manual_seed(0))}
    prompts = {"source": source, "positive": positive, "negative": source}
    return {"model": model, "latent": latent, "steps": STEP_COUNT, "cfg": 1.0, "preserve": 0.0, **prompts}


def record_activations(job, editor):
    """Run the edit, and return the (source, edit) activations by (step, frame). A frame's prompt identifies it."""
    run_inversion(job)  # the edit reuses the cached inversion, so the inversion's passes are not recorded
    network, timesteps, batch_records = job["model"].model.diffusion_model, [], []
    activations = {name: defaultdict(dict) for name in ("source", "positive")}

    def begin_pass(_, args, kwargs):
        if (timestep := float(args[1][0])) not in timesteps:
            timesteps.append(timestep)
        batch_records[:] = [
            activations[name][len(timesteps) - 1, frame]
            for context in kwargs["context"]
            for name in activations
            for frame, prompt in enumerate(job[name][0][0])
            if prompt.equal(context.cpu())
        ]

    def store_activation(name, batch):
        for record, values in zip(batch_records, batch, strict=True):
            record[name] = values.to("cpu", copy=True)

    with ExitStack() as hooks:

        def register_hook(module, name, record_input=False):
            hook = module.register_forward_hook(
                lambda _, inputs, output: store_activation(name, inputs[0] if record_input else output)
            )
            hooks.enter_context(hook)

        hooks.enter_context(network.register_forward_pre_hook(begin_pass, with_kwargs=True))
        blocks = [block for block in network.modules() if isinstance(block, BasicTransformerBlock)]
        for layer, block in enumerate(blocks):
            for attention_type, attention in (("self", block.attn1), ("cross", block.attn2)):
                for projection in "qkv":
                    register_hook(getattr(attention, f"to_{projection}"), (attention_type, layer, projection))
                register_hook(attention.to_out, (attention_type, layer, "output"), record_input=True)
        resnet = network.output_blocks[4][0]
        for module, name in ((resnet.out_layers, "residual"), (resnet.skip_connection, "shortcut"), (resnet, "resnet")):
            register_hook(module, name)
        sample_edited_latent(job, editor=editor)
    assert len(blocks) == LAYER_COUNT
    assert len(timesteps) == job["steps"]
    return dict(activations["source"]), dict(activations["positive"])


def split_heads(tokens):
    return rearrange(tokens, "token (head c) -> head token c", head=HEAD_COUNT)


def compute_attention_map(query, key):
    query, key = split_heads(query), split_heads(key)
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1)


def compute_layer_map(record, attention_type, layer):
    return compute_attention_map(record[attention_type, layer, "q"], record[attention_type, layer, "k"])


def assert_attention_output(record, attention_type, layer, attention_map, value):
    expected = rearrange(attention_map @ split_heads(value), "head token c -> token (head c)")
    error = compute_max_error(record[attention_type, layer, "output"], expected)
    assert error < 1e-5, f"{attention_type}-attention in layer {layer}"


def test_masactrl_attends_to_source_keys_and_values_with_edit_queries(job):
    source, edit = record_activations(job, "masactrl")
    for (step, frame), record in edit.items():
        for layer in range(LAYER_COUNT):
            injected = source[step, frame] if step / STEP_COUNT >= 4 / 50 and layer >= 10 else record
            attention_map = compute_attention_map(record["self", layer, "q"], injected["self", layer, "k"])
            assert_attention_output(record, "self", layer, attention_map, injected["self", layer, "v"])


def test_plug_and_play_injects_resnet_residual_and_decoder_attention_maps(job):
    source, edit = record_activations(job, "plug_and_play")
    for (step, frame), record in edit.items():
        injected = source[step, frame] if step / STEP_COUNT < 0.8 else record
        assert torch.allclose(record["resnet"], record["shortcut"] + injected["residual"], atol=1e-5)
        for layer in range(LAYER_COUNT):  # the decoder starts at layer 7, which the authors exclude
            injected = source[step, frame] if step / STEP_COUNT < 0.5 and layer >= 8 else record
            attention_map = compute_layer_map(injected, "self", layer)
            assert_attention_output(record, "self", layer, attention_map, record["self", layer, "v"])


@pytest.fixture(scope="module")
def prompt_to_prompt_activations(job):
    return record_activations(job, "prompt_to_prompt")


def test_prompt_to_prompt_injects_cross_attention_maps_of_aligned_tokens(prompt_to_prompt_activations):
    source, edit = prompt_to_prompt_activations
    # The source's tokens are <start> a ball on a floor <end>, and the edit's <start> a red cube on a checked floor.
    source_indices, replacement_indices, inserted_index = [0, 1, 2, 2, 3, 4, 0, *range(5, 75)], [2, 3], 6
    for (step, frame), record in edit.items():
        for layer in range(LAYER_COUNT):
            attention_map = compute_layer_map(record, "cross", layer)
            if step / STEP_COUNT < 0.4:
                aligned_map = compute_layer_map(source[step, frame], "cross", layer)[..., source_indices]
                aligned_map[..., replacement_indices] /= 2
                aligned_map[..., inserted_index] = attention_map[..., inserted_index]
                attention_map = aligned_map
            assert_attention_output(record, "cross", layer, attention_map, record["cross", layer, "v"])


def test_prompt_to_prompt_injects_self_attention_maps_in_coarse_layers(prompt_to_prompt_activations):
    source, edit = prompt_to_prompt_activations
    for (step, frame), record in edit.items():
        for layer in range(LAYER_COUNT):
            is_coarse = len(record["self", layer, "q"]) < LATENT_SHAPE[1] * LATENT_SHAPE[2]
            injected = source[step, frame] if step / STEP_COUNT < 0.6 and is_coarse else record
            attention_map = compute_layer_map(injected, "self", layer)
            assert_attention_output(record, "self", layer, attention_map, record["self", layer, "v"])


@pytest.fixture(scope="module")
def tokenflow_activations(job):
    generator = torch.Generator().manual_seed(0)
    prompts = {name: [[torch.randn(18, 3, 64, generator=generator), {}]] for name in ("source", "positive")}
    latent = {"samples": torch.randn(18, 4, 8, 8, generator=generator)}
    return record_activations(job | prompts | {"latent": latent, "steps": 2}, "tokenflow")


def test_tokenflow_keyframe_attends_to_first_and_previous_keyframes(tokenflow_activations):
    source, edit = tokenflow_activations
    for step, keyframes in enumerate(KEYFRAMES_BY_STEP):
        for index, keyframe in enumerate(keyframes):
            attended_frames = {keyframe, keyframes[0], keyframes[max(index - 1, 0)]}
            for layer in range(LAYER_COUNT):
                injected = source if step == 0 and layer >= 8 else edit  # as in Plug-and-Play
                key = torch.cat([injected[step, frame]["self", layer, "k"] for frame in attended_frames])
                value = torch.cat([edit[step, frame]["self", layer, "v"] for frame in attended_frames])
                attention_map = compute_attention_map(injected[step, keyframe]["self", layer, "q"], key)
                assert_attention_output(edit[step, keyframe], "self", layer, attention_map, value)


def test_tokenflow_interpolates_keyframe_outputs_at_source_nearest_neighbors(tokenflow_activations):
    source, edit = tokenflow_activations

    def compute_source_features(step, frame, layer):
        return functional.normalize(torch.cat([source[step, frame]["self", layer, name] for name in "kv"], 1))

    def propagate_output(step, frame, keyframe, layer):
        similarities = compute_source_features(step, frame, layer) @ compute_source_features(step, keyframe, layer).T
        return edit[step, keyframe]["self", layer, "output"][similarities.argmax(1)]

    errors = []
    for (step, frame), record in edit.items():
        keyframes = KEYFRAMES_BY_STEP[step]
        if frame in keyframes:
            continue
        weights = {keyframe: 8 - abs(frame - keyframe) for keyframe in keyframes if abs(frame - keyframe) < 8}
        for layer in range(LAYER_COUNT):
            total = sum(weight * propagate_output(step, frame, keyframe, layer) for keyframe, weight in weights.items())
            errors.append((record["self", layer, "output"] - total / sum(weights.values())).abs().amax(1))
    # Rounding error can change the nearest neighbor where two tokens are almost tied.
    assert (torch.cat(errors) < 1e-5).float().mean() > 0.999
