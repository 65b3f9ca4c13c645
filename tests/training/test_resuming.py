"""Run fingerprints, resuming from checkpoints, and recovery from a full disk or a deleted file."""

import json
import resource
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Barrier

import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_freelunch import FreeU_V2
from comfy_extras.nodes_model_advanced import ModelSamplingDiscrete, RescaleCFG
from comfy_extras.nodes_pag import PerturbedAttentionGuidance
from comfy_extras.nodes_sag import SelfAttentionGuidance
from comfy_extras.nodes_torch_compile import TorchCompileModel

from easel import ROOT, storage
from easel.harness.calls import call_node
from easel.harness.outpainting import run_ipm_training
from easel.harness.token_training import write_cutout_pairs
from easel.nodes.patches import BlockCausalAttention, FastSampling
from easel.nodes.train.leftrefill import LoadScenes, TrainLeftRefill
from easel.samplers.ipm import policy
from easel.training import fingerprint, loop
from easel.training.fingerprint import hash_model_patches, hash_model_weights
from easel.training.ipm.examples import ExampleCache
from easel.training.leftrefill import command
from easel.training.leftrefill.run import RefillTrainingResult
from easel.training.leftrefill.tasks import SceneDataset

pytestmark = pytest.mark.usefixtures("embeddings")
NEW_RUN_STATUS, COMPLETED_RUN_STATUS = "Began at step 1.", "Resumed after step 2 of 2."


def train_refill_for_report(checkpoint, directory_name="pairs", **settings):
    scenes = call_node(LoadScenes, folder=directory_name, task="left to right", panel_size=64)
    inputs = {"model": checkpoint.model, "clip": checkpoint.clip, "vae": checkpoint.vae, "scenes": scenes}
    return call_node(TrainLeftRefill, **inputs, steps=2, batch=1, **settings)[1]


def train_ipm_for_report(checkpoint, directory):
    return run_ipm_training(checkpoint, directory, size=64, steps=2, reward=0.0)[2]


def apply_patch(checkpoint, node, **settings):
    return replace(checkpoint, model=call_node(node, model=checkpoint.model, **settings))


@pytest.fixture
def pair_directory(tmp_path):
    return write_cutout_pairs(tmp_path / "input" / "pairs", 2)


@contextmanager
def simulate_full_disk():
    """Make the operating system fail every write beyond 10 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_patch_digests_are_reproducible_and_distinct(miniature):
    patches = [
        (ModelSamplingDiscrete, {"sampling": "eps"}),
        (ModelSamplingDiscrete, {"sampling": "v_prediction"}),
        (ModelSamplingDiscrete, {"sampling": "v_prediction", "zsnr": True}),
        (PerturbedAttentionGuidance, {"scale": 2.0}),
        (PerturbedAttentionGuidance, {"scale": 3.0}),
        (SelfAttentionGuidance, {}),
        (FreeU_V2, {"b1": 1.1}),
        (FreeU_V2, {"b1": 1.2}),
        (RescaleCFG, {}),
        (TorchCompileModel, {}),
    ]
    # Keep all models alive, so that no two share a memory address.
    models = [apply_patch(miniature, node, **settings).model for node, settings in patches * 2]
    digests = [hash_model_patches(model, include_sampling_patches=True)[0] for model in models]
    assert digests[: len(patches)] == digests[len(patches) :]
    assert len(set(digests)) == len(patches)


@pytest.mark.parametrize(
    ("node", "settings", "expected"),
    [
        (FastSampling, {}, "d03916719cdf80e5"),
        (BlockCausalAttention, {"views": 2, "mode": "causal"}, "69d40d5bd5d80af7"),
    ],
)
def test_digests_of_easel_patches_are_stable(miniature, node, settings, expected):
    """Renaming a patch's functions, keywords or free variables would orphan the IPM runs that used it."""
    model = apply_patch(miniature, node, **settings).model
    assert hash_model_patches(model, include_sampling_patches=True) == [expected]


def test_digest_of_a_posed_scene_is_stable(tmp_path):
    """The digest includes `repr(Pose)`, so renaming the class or its fields would orphan novel-view runs."""
    (scene := tmp_path / "toy").mkdir()
    for name in ("0.png", "1.png"):
        (scene / name).touch()
    (scene / "cameras.csv").write_text("0.png, 0\n1.png, 30, 10, 1")
    assert SceneDataset(tmp_path, "novel views", 1, 64).summarize_scene(scene).content_digest == "88e29e6f4400a3d6"


@pytest.mark.usefixtures("pair_directory")
def test_patch_starts_a_new_run_only_in_trainers_that_apply_it(miniature, single_image_directory):
    eps, velocity = (apply_patch(miniature, ModelSamplingDiscrete, sampling=name) for name in ("eps", "v_prediction"))
    pag = apply_patch(eps, PerturbedAttentionGuidance)
    reports = [train_refill_for_report(checkpoint) for checkpoint in (eps, velocity, pag)]
    assert [NEW_RUN_STATUS in report for report in reports] == [True, True, False]
    reports = [train_ipm_for_report(checkpoint, single_image_directory) for checkpoint in (eps, velocity, pag, eps)]
    assert [NEW_RUN_STATUS in report for report in reports] == [True, True, True, False]


def test_state_mutated_during_sampling_does_not_start_a_new_run(miniature, single_image_directory):
    wrapped, calls = replace(miniature, model=miniature.model.clone()), []
    wrapped.model.add_wrapper(
        WrappersMP.APPLY_MODEL, lambda executor, *args, **kwargs: calls.append(1) or executor(*args, **kwargs)
    )
    assert hash_model_patches(wrapped.model, include_sampling_patches=True)
    assert NEW_RUN_STATUS in train_ipm_for_report(wrapped, single_image_directory)
    assert calls
    assert COMPLETED_RUN_STATUS in train_ipm_for_report(wrapped, single_image_directory)


def test_weight_digest_is_independent_of_the_loaded_clone(miniature, monkeypatch):
    monkeypatch.setattr(fingerprint, "SAMPLE_COUNT", 10**6)
    clone = apply_patch(miniature, ModelSamplingDiscrete, zsnr=True).model
    clone.add_patches({"diffusion_model.out.2.weight": (torch.ones(4, 64, 3, 3),)})
    comfy.model_management.unload_all_models()
    expected = hash_model_weights(miniature.model), hash_model_weights(clone)
    comfy.model_management.load_models_gpu([clone])
    assert (hash_model_weights(miniature.model), hash_model_weights(clone)) == expected
    comfy.model_management.unload_all_models()


def test_weight_digest_distinguishes_scaled_fp8_models():
    def hash_quantized_model(seed):
        weight = torch.randn(16, 16, generator=torch.Generator().manual_seed(seed)).to(torch.float8_e4m3fn)
        state = {"0.weight": weight, "0.bias": torch.zeros(16)}
        operations, state["0.weight_scale"] = comfy.ops.mixed_precision_ops(), torch.tensor(0.5)
        state["0.comfy_quant"] = torch.tensor(list(json.dumps({"format": "float8_e4m3fn"}).encode())).byte()
        network = torch.nn.Sequential(operations.Linear(16, 16, device="cpu"))
        network.load_state_dict(state, strict=False)
        return hash_model_weights(ModelPatcher(network, torch.device("cpu"), torch.device("cpu")))

    assert hash_quantized_model(0) == hash_quantized_model(0)
    assert hash_quantized_model(0) != hash_quantized_model(1)


def test_copied_dataset_resumes_and_reordered_dataset_does_not(miniature, pair_directory, embeddings):
    for old_stem, new_stem in (("1-scene", "photo"), ("2-cut-out", "sketch")):
        (pair_directory / "pair00001" / f"{old_stem}.png").rename(pair_directory / "pair00001" / f"{new_stem}.png")
    (pair_directory / "notes.docx").touch()
    summary, skipped_line, order_line, status_line, saved_line = train_refill_for_report(miniature).splitlines()
    assert summary.startswith("Used 2 scenes")
    assert skipped_line.endswith("notes.docx")
    assert order_line.endswith("pair00001/photo.png then sketch.png")
    assert status_line.startswith(NEW_RUN_STATUS)
    assert str(embeddings / "leftrefill_001") in saved_line
    copy = shutil.copytree(pair_directory, pair_directory.with_name("copy"), copy_function=shutil.copyfile)
    assert COMPLETED_RUN_STATUS in train_refill_for_report(miniature, "copy")
    (copy / "pair00001" / "sketch.png").rename(copy / "pair00001" / "before.png")
    assert NEW_RUN_STATUS in train_refill_for_report(miniature, "copy")


def test_version_0_3_runs_resume_unless_their_image_order_was_reversed(miniature, tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests" / "stored" / "runs-0.3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr(policy, "HIDDEN_DIM", 4)
    monkeypatch.setattr(ExampleCache, "save_example", lambda *_: pytest.fail("a cached example was recomputed"))
    assert "Resumed after step 1 of 2." in train_ipm_for_report(miniature, tmp_path / "input" / "pictures")
    assert "Resumed after step 1 of 2." in train_refill_for_report(miniature)
    assert NEW_RUN_STATUS in train_refill_for_report(miniature, "backwards")


@pytest.mark.usefixtures("pair_directory")
def test_full_disk_loses_no_step_and_leaves_no_partial_file(miniature, tmp_path, embeddings, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    initial_files = set(embeddings.iterdir())
    with pytest.raises(OSError, match="could not be saved .* Free some disk space"), simulate_full_disk():
        train_refill_for_report(miniature, train="tokens and LoRA")
    assert set(embeddings.iterdir()) == initial_files
    assert not [*tmp_path.glob("loras/*"), *tmp_path.glob("output/*/*")]
    assert COMPLETED_RUN_STATUS in train_refill_for_report(miniature, train="tokens and LoRA")
    assert not loop.UNSAVED_CHECKPOINTS


def test_command_retries_saving_while_its_checkpoint_is_unsaved(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "UNSAVED_CHECKPOINTS", {tmp_path: {}})
    (tmp_path / "embeddings").touch()
    monkeypatch.setattr(command.time, "sleep", lambda _: (tmp_path / "embeddings").unlink())
    result = RefillTrainingResult({"clip_h": torch.ones(1, 8)}, {"up": torch.ones(1)}, 64, [], "")
    paths = command.save_with_retry(result, "custom", tmp_path)
    assert [path.name for path in paths] == ["custom_001.safetensors"] * 2
    assert all(path.exists() for path in paths)


@pytest.mark.usefixtures("pair_directory")
def test_node_fingerprint_changes_only_when_the_saved_file_is_deleted(miniature, embeddings):
    fingerprints = [TrainLeftRefill.fingerprint_inputs(name="custom")]
    for _ in range(2):
        train_refill_for_report(miniature, name="custom")
        assert TrainLeftRefill.fingerprint_inputs(name="custom") == fingerprints[-1]
        (embeddings / "custom_001.safetensors").unlink()
        fingerprints.append(TrainLeftRefill.fingerprint_inputs(name="custom"))
    assert len(set(fingerprints)) == 3


def test_concurrent_saves_reserve_distinct_filenames(tmp_path):
    barrier = Barrier(4, timeout=30)

    def save_file(_):
        with storage.reserve_filename("custom", tmp_path) as filename:
            barrier.wait()
            loop.CHECKPOINT_FORMAT.write(tmp_path / filename, {})

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(save_file, range(4)))
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"custom_00{n}.safetensors" for n in range(1, 5)]


def test_temporary_directory_has_default_permissions(tmp_path):
    (tmp_path / "default").mkdir()
    with storage.atomic_write(tmp_path / "file") as temporary_path:
        temporary_path.touch()
        assert temporary_path.parent.stat().st_mode == (tmp_path / "default").stat().st_mode


def test_temporaries_of_exited_processes_are_removed_only_for_this_host(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        (tmp_path / f"{storage.TEMPORARY_PREFIX}{process.pid}-0").mkdir()
    (remote_temporary := tmp_path / f".easel-another machine-{process.pid}-0").mkdir()
    with storage.atomic_write(tmp_path / "file") as temporary_path:
        temporary_path.touch()
    assert {path.name for path in tmp_path.iterdir()} == {"file", remote_temporary.name}
