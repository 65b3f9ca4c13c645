"""Training LeftRefill's tokens through the node."""

import random
import shutil
from dataclasses import replace

import comfy.model_management
import comfy.sd
import folder_paths
import nodes as stock
import pytest
import torch
from comfy.ldm.modules import attention
from safetensors.torch import load_file

from easel.embeddings.encoding import VIEW_PROMPTS_KEY, encode_embeddings, encode_prompt, get_embedding_dims
from easel.embeddings.files import load_tokens
from easel.harness.calls import Checkpoint, call_node
from easel.harness.devices import CPU
from easel.harness.miniature import loading
from easel.harness.miniature.turntables import render_turntable_views
from easel.harness.random_models import build_random_model, build_random_vae
from easel.harness.token_training import compute_cutout_psnr, generate_novel_views, train_tokens, write_cutout_pairs
from easel.training import loop
from easel.training.leftrefill import run as refill
from easel.training.leftrefill.denoising import DenoisingObjective
from easel.training.leftrefill.prompts import TextEncoders
from easel.training.leftrefill.tasks import SceneDataset
from easel.training.trainable_copies import copy_submodule

pytestmark = pytest.mark.usefixtures("embeddings")
FAST_SETTINGS = {"steps": 2, "batch": 2, "learning_rate": 1e-2}
NOVEL_VIEW_SETTINGS = {"task": "novel views", "views": 2, "panel_size": 64}


def load_saved_tensors(checkpoint, directory_name="embeddings"):
    return load_file(folder_paths.get_full_path(directory_name, checkpoint.tokens))


def compute_max_difference(actual, expected):
    """Return the largest absolute difference between two tensor dicts, which must have the same keys."""
    assert actual.keys() == expected.keys()
    return torch.stack([(actual[key] - expected[key]).abs().max().float() for key in expected]).max()


def test_prompt_tuning_learns_a_task_without_modifying_the_checkpoint(tmp_path, flatten_weights):
    with torch.inference_mode():  # as ComfyUI loads them
        base = Checkpoint(loading.load_model(), loading.load_clip(), loading.load_vae(), panel_size=64)
    write_cutout_pairs(tmp_path / "input" / "pairs", 24)
    modules = base.model.model, base.clip.cond_stage_model, base.vae.first_stage_model
    initial_weights, rng_state, task = flatten_weights(*modules), torch.get_rng_state(), {"task": "left to right"}
    baseline = train_tokens(base, "pairs", task, steps=1, batch=1, learning_rate=1e-7)
    trained = train_tokens(base, "pairs", task, steps=40, batch=4, learning_rate=0.05)
    assert torch.equal(flatten_weights(*modules), initial_weights)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert compute_cutout_psnr(trained, 6, steps=6).mean() > compute_cutout_psnr(baseline, 6, steps=6).mean() + 1.5


@pytest.mark.usefixtures("turntable_directory")
@pytest.mark.parametrize(("family", "inpainting"), [("sd15", False), ("sd2", True), ("sdxl", True)])
def test_every_token_is_trained_and_loads_in_both_prompt_nodes(clips, embeddings, monkeypatch, family, inpainting):
    base = Checkpoint(build_random_model(family, inpainting), clips[family], build_random_vae(family), panel_size=64)
    trained = train_tokens(
        base, "toys", NOVEL_VIEW_SETTINGS, **FAST_SETTINGS, train="tokens and LoRA", name="../custom"
    )
    tokens, embedding_dims = load_saved_tensors(trained), get_embedding_dims(base.clip)
    for encoder_name, dim in embedding_dims.items():
        vectors = torch.cat([tokens[encoder_name], tokens[f"{encoder_name}.views"].flatten(0, 1)])
        assert vectors.shape == (45 + 2 * 5, dim)
        assert len(vectors.unique(dim=0)) == len(vectors)
    assert len(encode_prompt(base.clip, load_tokens(embeddings / trained.tokens), "", "")[0][1][VIEW_PROMPTS_KEY]) == 2
    for tokenizer in vars(base.clip.tokenizer).values():
        if hasattr(tokenizer, "embedding_directory"):
            monkeypatch.setattr(tokenizer, "embedding_directory", [str(embeddings)])
    stock_prompt = call_node(stock.CLIPTextEncode, clip=base.clip, text="embedding:_custom_001")
    expected = encode_embeddings(base.clip, {name: tokens[name] for name in embedding_dims}, "")
    assert torch.equal(stock_prompt[0][0], expected[0][0])
    _, poses, images = render_turntable_views(0, 3)
    assert generate_novel_views(trained, images[:2], poses[:2], poses[2:], steps=2).shape == (1, 64, 64, 3)


@pytest.mark.parametrize(("family", "layer"), [("sd15", None), ("sd15", -2), ("sd2", None), ("sdxl", None)])
def test_prompt_encoding_in_training_matches_inference(clips, family, layer):
    clip = clips[family].clone()
    clip.clip_layer(layer)
    tokens = {name: 0.02 * torch.randn(2, 51, dim) for name, dim in get_embedding_dims(clip).items()}
    context, pooled = TextEncoders(clip, CPU).encode_tokens(tokens)
    ((expected, extras),) = encode_embeddings(clip, {name: batch[1] for name, batch in tokens.items()}, "")
    assert torch.allclose(context[1:], expected, atol=1e-4)
    assert torch.allclose(pooled[1:], extras["pooled_output"], atol=1e-4)


@pytest.mark.usefixtures("turntable_directory")
@pytest.mark.parametrize("train", ["tokens and LoRA", "tokens and U-Net"])
def test_stock_loader_reproduces_a_unet_trained_on_top_of_a_lora(miniature, monkeypatch, train):
    patched_model, results, build_objective = miniature.model.clone(), [], refill.build_objective
    patched_model.add_patches({"diffusion_model.out.2.weight": (0.05 * torch.randn(4, 64, 3, 3),)})
    comfy.model_management.load_models_gpu([patched_model])
    monkeypatch.setattr(refill, "build_objective", lambda config: results.append(build_objective(config)) or results[0])
    base = replace(miniature, model=patched_model)
    trained = train_tokens(base, "toys", NOVEL_VIEW_SETTINGS, **FAST_SETTINGS, train=train)
    ((objective, _),) = results
    inputs = torch.randn(1, 9, 8, 16), torch.tensor([500.0]), torch.randn(1, 77, 64)
    with torch.no_grad():
        expected = objective.unet(*inputs)
        untrained = copy_submodule(patched_model, "diffusion_model", CPU, torch.float32)(*inputs)
        comfy.model_management.load_models_gpu([trained.model])
        actual = trained.model.model.diffusion_model(*inputs)
    assert (actual - expected).abs().max() < 0.01 * (untrained - expected).abs().max()
    ranks = {value.shape[0] for key, value in load_saved_tensors(trained, "loras").items() if "lora_down" in key}
    assert ranks == ({16} if "LoRA" in train else set())


@pytest.mark.usefixtures("turntable_directory")
@pytest.mark.parametrize("scene_settings", [NOVEL_VIEW_SETTINGS, {"task": "fill", "views": 3, "panel_size": 64}])
def test_gradient_accumulation_and_checkpointing_do_not_change_the_tokens(
    miniature, output_directory, monkeypatch, scene_settings
):
    def train_and_load_tokens(seed):
        settings = FAST_SETTINGS | {"train": "tokens and LoRA", "learning_rate": 1e-3, "seed": seed}
        return load_saved_tensors(train_tokens(miniature, "toys", scene_settings, **settings))

    expected = train_and_load_tokens(seed=0)
    shutil.rmtree(output_directory)
    monkeypatch.setattr(refill, "PANEL_PIXELS_PER_PASS", 1)
    monkeypatch.setattr(refill, "GRADIENT_CHECKPOINTING_THRESHOLD_BYTES", 0)
    assert compute_max_difference(train_and_load_tokens(seed=0), expected) <= 1e-4
    assert compute_max_difference(train_and_load_tokens(seed=1), expected) > 1e-4


@pytest.mark.usefixtures("turntable_directory")
def test_non_differentiable_attention_backend_is_not_used(miniature, output_directory, monkeypatch):
    expected = load_saved_tensors(train_tokens(miniature, "toys", {"panel_size": 64}, **FAST_SETTINGS))
    shutil.rmtree(output_directory)
    backend = attention.wrap_attn(lambda *args, **kwargs: attention.attention_basic(*args, **kwargs).detach())
    monkeypatch.setattr(attention, "optimized_attention", backend)
    actual = load_saved_tensors(train_tokens(miniature, "toys", {"panel_size": 64}, **FAST_SETTINGS))
    assert compute_max_difference(actual, expected) == 0


def test_attention_across_novel_views_is_causal(fill_config, turntable_directory):
    dataset = SceneDataset(turntable_directory, **NOVEL_VIEW_SETTINGS)
    objective, _ = refill.build_objective(replace(fill_config, scenes=dataset, train="tokens and LoRA"))
    outputs, example = [], dataset.sample_example(random.Random(0), 2)
    objective.unet.register_forward_hook(lambda _, __, output: outputs.append(output))
    for zeroed_index in (None, 1, 0):
        canvases = example.canvases.clone()
        if zeroed_index is not None:
            canvases[zeroed_index] = 0
        objective.compute_loss([(replace(example, canvases=canvases), random.Random(0))])
    baseline, second_zeroed, first_zeroed = outputs
    assert torch.equal(second_zeroed[0], baseline[0])
    assert not torch.equal(first_zeroed[1], baseline[1])


@pytest.mark.usefixtures("turntable_directory")
def test_interrupted_run_resumes_to_identical_files(miniature, output_directory, monkeypatch):
    settings = FAST_SETTINGS | {"steps": 3, "train": "tokens and LoRA"}
    uninterrupted = train_tokens(miniature, "toys", NOVEL_VIEW_SETTINGS, **settings)
    shutil.rmtree(output_directory)
    compute_loss, calls = DenoisingObjective.compute_loss, []

    def interrupt_third_call(self, batch):
        calls.append(1)
        comfy.model_management.interrupt_current_processing(len(calls) == 3)
        return compute_loss(self, batch)

    monkeypatch.setattr(DenoisingObjective, "compute_loss", interrupt_third_call)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        train_tokens(miniature, "toys", NOVEL_VIEW_SETTINGS, **settings)
    resumed = train_tokens(miniature, "toys", NOVEL_VIEW_SETTINGS, **settings)
    assert len(calls) == 4
    assert resumed.tokens != uninterrupted.tokens
    for name in ("embeddings", "loras"):
        assert compute_max_difference(load_saved_tensors(resumed, name), load_saved_tensors(uninterrupted, name)) == 0


def test_invalid_inputs_are_rejected_before_the_first_step(miniature, clips, turntable_directory, monkeypatch):
    monkeypatch.setattr(loop.TrainingRun, "run_step", lambda *_: pytest.fail("training started"))
    with pytest.raises(ValueError, match="SD1.5, SD2 and SDXL, and not for Flux"):
        train_tokens(Checkpoint(build_random_model("flux"), clips["flux"], build_random_vae("flux")), "toys", {})
    with pytest.raises(ValueError, match="CLIP is for SD1.5"):
        train_tokens(replace(miniature, clip=clips["sd15"]), "toys", {})
    with pytest.raises(ValueError, match="frozen U-Net cannot learn novel views"):
        train_tokens(miniature, "toys", NOVEL_VIEW_SETTINGS)
    image_path = turntable_directory / "toy00002" / "1.png"
    image_path.write_bytes(image_path.read_bytes()[:200])
    with pytest.raises(ValueError, match="toy00002/1.png cannot be read"):
        train_tokens(miniature, "toys", {})
