"""Files saved by Easel 0.3 load in the current nodes and reproduce that release's output."""

import asyncio
import tarfile

import folder_paths
import nodes as stock
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from easel import ROOT
from easel.harness.calls import call_node
from easel.harness.random_models import build_random_model, build_random_vae
from easel.nodes import Easel

NODES = {node.define_schema().node_id: node for node in asyncio.run(Easel().get_node_list())}
CONTEXT_DIMS = {"sd15": 768, "sd2": 1024, "sdxl": 2048, "flux": 4096, "sd3": 4096}
TOLERANCE = 0.5 / 255  # half an 8-bit level


def run_node(name, /, **inputs):
    return call_node(NODES[f"Easel_{name}"], **inputs)


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests" / "stored" / "models-0.3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name in ("embeddings", "loras", "ipm_policies"):
        monkeypatch.setitem(folder_paths.folder_names_and_paths, name, ([str(tmp_path / name)], {".safetensors"}))
    return tmp_path


def run_fill(miniature, images):
    stitch_inputs = {name: images[name] for name in ("target", "mask", "reference")}
    canvas, mask, layout, *_ = run_node("StitchCanvas", **stitch_inputs, panel_size=64)
    positive, negative = run_node("LeftRefillPrompt", clip=miniature.clip, tokens="fill_001.safetensors")
    inputs = {"model": miniature.model, "vae": miniature.vae, "positive": positive, "negative": negative}
    latent = run_node("LeftRefillSampler", **inputs, canvas=canvas, mask=mask, layout=layout, steps=2)
    return run_node("CropRight", canvas=call_node(stock.VAEDecode, vae=miniature.vae, samples=latent), layout=layout)[0]


def run_novel_view(miniature, images):
    model = call_node(stock.LoraLoaderModelOnly, model=miniature.model, lora_name="turn_001.safetensors")
    inputs = {"model": model, "clip": miniature.clip, "vae": miniature.vae, "reference": images["toy"]}
    return run_node("NovelViews", **inputs, tokens="turn_001.safetensors", poses="90", steps=2)


def preview_composition(policy_name, model, vae, prompt, images):
    inputs = {"model": model, "vae": vae, "positive": prompt, "negative": prompt}
    policy = run_node("LoadIPMPolicy", name=f"{policy_name}_001.safetensors")
    return run_node("IPMInitLatent", **inputs, image=images["target"], mask=1 - images["mask"], policy=policy)[5]


def run_policy(miniature, images):
    prompt = call_node(stock.CLIPTextEncode, clip=miniature.clip, text="a red ball on a plain sand floor")
    return preview_composition("scene", miniature.model, miniature.vae, prompt, images)


# Keyed by the name of each case's model files and expected images in the archive.
CASES = {"fill": run_fill, "turn": run_novel_view, "scene": run_policy}


def compute_max_error(case, miniature, release_directory):
    """Return the largest pixel error against the release's output on ComfyUI 0.3.75 or 0.33, whichever is closer.

    The two versions seed the per-step noise differently.
    """
    images = load_file(release_directory / "pictures.safetensors")
    return float((CASES[case](miniature, images) - images[case]).abs().flatten(1).amax(1).min())


@pytest.mark.parametrize("case", CASES)
def test_released_file_reproduces_the_released_output(miniature, release_directory, case):
    assert compute_max_error(case, miniature, release_directory) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "directory_name"),
    [("fill", "embeddings"), ("turn", "embeddings"), ("turn", "loras"), ("scene", "ipm_policies")],
)
def test_perturbed_weights_exceed_the_tolerance(miniature, release_directory, case, directory_name):
    path = release_directory / directory_name / f"{case}_001.safetensors"
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.offset_keys()}
    # A token file identifies its LoRA by a copy of the LoRA's last tensor, and a mismatch raises an error.
    signature_keys = ("lora_mark", max(load_file(release_directory / "loras" / "turn_001.safetensors")))
    save_file({key: value if key in signature_keys else 0.9 * value for key, value in tensors.items()}, path, metadata)
    assert compute_max_error(case, miniature, release_directory) > 4 * TOLERANCE


@pytest.mark.parametrize("family", CONTEXT_DIMS)
def test_released_policy_is_accepted_only_by_its_model_family(release_directory, family):
    prompt = [[torch.zeros(1, 77, CONTEXT_DIMS[family]), {}]]
    images = load_file(release_directory / "pictures.safetensors")
    inputs = build_random_model(family), build_random_vae(family), prompt, images
    assert preview_composition(family, *inputs).isfinite().all()
    for mismatched_family in CONTEXT_DIMS.keys() - {family}:
        with pytest.raises(ValueError, match="policy"):
            preview_composition(mismatched_family, *inputs)
