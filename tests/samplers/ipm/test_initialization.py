"""IPM Init Latent: outpainting from a composition."""

import random

import nodes as stock
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from safetensors.torch import save_file

from easel.harness.calls import Checkpoint, call_node
from easel.harness.editing import decode_latent
from easel.harness.miniature import loading
from easel.harness.miniature.products import make_held_out_product, measure_background_detail
from easel.harness.miniature.render import render_scene
from easel.harness.miniature.scenes import sample_camera
from easel.harness.outpainting import build_outpainting_job, sample_with_ipm, sample_without_ipm
from easel.harness.outpainting_evaluation import OutpaintingEvaluation
from easel.harness.random_models import build_random_model, build_random_vae
from easel.nodes.ipm import IPMInitLatent
from easel.nodes.scene import PlaceSubject
from easel.samplers.ipm.policy import load_policy, save_policy


def build_product_job(checkpoint, width=96, height=64):
    product = make_held_out_product(0)
    canvas, mask, _ = call_node(PlaceSubject, image=product.cutout_rgba, width=width, height=height, scale=0.5)
    return build_outpainting_job(checkpoint, canvas, mask, product.scene.caption)


def compute_initial_latent(job, **inputs):
    return call_node(IPMInitLatent, **job | inputs)[4]["samples"]


def apply_controlnet(job, **widgets):
    """Return the (positive, negative) prompts of `job` with the miniature ControlNet applied."""
    inputs = {name: job[name] for name in ("positive", "negative", "image")}
    return call_node(stock.ControlNetApplyAdvanced, **inputs, control_net=loading.load_controlnet(), **widgets)


@pytest.fixture(scope="module")
def job(miniature):
    return build_product_job(miniature)


@pytest.fixture
def policy_path(job, policy_factory, tmp_path):
    save_policy(policy_factory(job), path := tmp_path / "café.safetensors")
    return path


def test_only_hybrid_0_equals_standard_sampling(job):
    baseline = sample_without_ipm(job, seed=3, steps=6)
    assert (sample_with_ipm(job, seed=3, steps=6, hybrid=0.0) - baseline).abs().max() < 1e-4
    assert (sample_with_ipm(job, seed=3, steps=6, hybrid=0.1) - baseline).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "inpainting"), [("sd15", True), ("sdxl", False), ("flux", True), ("flux", False), ("sd3", False)]
)
def test_each_family_supports_every_composition_source(clips, policy_factory, family, inpainting):
    job = build_product_job(Checkpoint(build_random_model(family, inpainting), clips[family], build_random_vae(family)))
    settings = {"steps": 4, "cfg": 1.0}
    baseline = sample_without_ipm(job, **settings)
    assert (sample_with_ipm(job, hybrid=0.0, **settings) - baseline).abs().max() < 1e-4 * baseline.std().clamp(min=1)
    sources = {}, {"backdrop": torch.rand(1, 30, 50, 4)}, {"policy": policy_factory(job)}
    results = [sample_with_ipm(job, **source, **settings) for source in sources]
    assert len({float(result.sum()) for result in (baseline, *results)}) == 4
    if not inpainting:
        is_subject = torch.nn.functional.max_pool2d(job["mask"], 8)[0] == 0
        for result in results:
            assert torch.allclose(result[..., is_subject], baseline[..., is_subject], atol=1e-4)


def test_hybrid_interpolates_the_initial_latent_linearly(job):
    latents = [compute_initial_latent(job, steps=6, hybrid=hybrid) for hybrid in (0.0, 0.3, 1.0)]
    assert torch.allclose(torch.lerp(latents[0], latents[2], 0.3), latents[1], atol=1e-4)


def test_draft_reduces_expansion_without_degrading_the_background(miniature):
    evaluation = OutpaintingEvaluation(miniature, 20)
    baseline, drafted = (
        evaluation.score_latent(sample(evaluation.job)) for sample in (sample_without_ipm, sample_with_ipm)
    )
    assert drafted.expansion.mean() < baseline.expansion.mean() * 2 / 3
    assert drafted.agreement.mean() > 0.95 * baseline.agreement.mean()
    assert drafted.detail.mean() > 0.85 * baseline.detail.mean()


def test_backdrop_gradient_appears_in_the_preview_and_the_result(miniature):
    job = build_product_job(miniature, 128, 128)
    backdrop = torch.linspace(0.15, 0.9, 40).view(1, 1, 40, 1).expand(1, 40, 40, 3)
    preview = call_node(IPMInitLatent, **job, backdrop=backdrop)[5]
    result = decode_latent(miniature, sample_with_ipm(job, backdrop=backdrop, start=0.7, steps=10))
    for image in (preview, result):
        assert image.shape == job["image"].shape
        assert image[:, :, -24:].mean() > image[:, :, :24].mean() + 0.2


@pytest.mark.parametrize(("steps", "cfg"), [(20, 5.0), (20, 1.0), (4, 1.0), (2, 5.0)])
def test_draft_takes_no_more_forward_passes_than_standard_sampling(job, steps, cfg):
    model, batch_sizes = job["model"].clone(), []
    model.add_wrapper_with_key(
        WrappersMP.APPLY_MODEL, "spy", lambda _, x, *args, **kwargs: batch_sizes.append(len(x)) or x
    )
    sample_with_ipm(job, model=model, steps=steps, cfg=cfg)
    assert sum(batch_sizes) <= steps * (1 if cfg == 1 else 2)


def test_controlnet_applies_to_the_draft_and_the_output_prompt(job):
    positive, negative = apply_controlnet(job)
    outputs = call_node(IPMInitLatent, **job | {"positive": positive, "negative": negative}, steps=4)
    assert not torch.equal(outputs[4]["samples"], compute_initial_latent(job, steps=4))
    assert "control" in outputs[0][0][1]


def test_image_and_mask_are_cropped_as_by_vae_encode(job):
    padded = {"image": torch.nn.functional.pad(job["image"], (0, 0, 2, 3, 1, 1))}
    padded["mask"] = torch.nn.functional.pad(job["mask"], (2, 3, 1, 1))[0]
    assert torch.allclose(sample_with_ipm(job, **padded, steps=3), sample_with_ipm(job, steps=3), atol=1e-4)


def test_policy_round_trips_through_a_file(job, policy_factory, tmp_path):
    save_policy(policy := policy_factory(job), path := tmp_path / "café.safetensors")
    assert torch.equal(
        compute_initial_latent(job, policy=load_policy(path)), compute_initial_latent(job, policy=policy)
    )


def test_policy_for_another_family_is_rejected(clips, policy_path):
    sd15_job = build_product_job(Checkpoint(build_random_model("sd15"), clips["sd15"], build_random_vae("sd15")))
    with pytest.raises(ValueError, match="policy is for a model with 64-wide.*but the model is SD1.5"):
        compute_initial_latent(sd15_job, policy=load_policy(policy_path))


def test_truncated_policy_file_is_rejected(policy_path):
    policy_path.write_bytes(policy_path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="café.safetensors cannot be read: it is damaged or cut short"):
        load_policy(policy_path)


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "not an IPM policy"), ({"easel_policy_version": "2"}, "policy format 2")]
)
def test_policy_file_with_missing_or_newer_version_is_rejected(tmp_path, metadata, message):
    save_file({"weight": torch.ones(1)}, path := tmp_path / "policy.safetensors", metadata)
    with pytest.raises(ValueError, match=message):
        load_policy(path)


def test_controlnet_that_ends_before_start_is_rejected(job):
    positive, _ = apply_controlnet(job, end_percent=0.4)
    with pytest.raises(ValueError, match="ControlNet ends before sampling starts"):
        compute_initial_latent(job, positive=positive, backdrop=job["image"])


def test_empty_mask_is_rejected(job):
    with pytest.raises(ValueError, match="`mask` is empty"):
        compute_initial_latent(job, mask=torch.zeros(1, 64, 64))


def test_backdrop_with_mismatched_batch_size_is_rejected(job):
    with pytest.raises(ValueError, match="1 .* but `backdrop` has 3"):
        compute_initial_latent(job, backdrop=torch.rand(3, 8, 8, 3))


def test_backdrop_together_with_policy_is_rejected(job, policy_factory):
    with pytest.raises(ValueError, match="Disconnect one"):
        compute_initial_latent(job, backdrop=job["image"], policy=policy_factory(job))


@pytest.fixture(scope="module")
def patterned_scene():
    """(product, ground-truth image, subject mask) of a scene with a patterned floor."""
    products = map(make_held_out_product, range(9))
    product = next(product for product in products if product.scene.floor.pattern != "plain")
    ground_truth, labels = render_scene(product.scene, sample_camera(random.Random(0)))
    return product, ground_truth, labels.abs() == 1


def test_evaluation_segments_the_whole_subject_from_a_partial_mask(patterned_scene):
    product, ground_truth, subject_mask = patterned_scene
    partial_mask = subject_mask & (subject_mask.cumsum(0) < 8)
    assert torch.equal(product.segment_subject(ground_truth, partial_mask), subject_mask)


def test_evaluation_metrics_penalize_a_flat_gray_background(patterned_scene):
    product, ground_truth, subject_mask = patterned_scene
    gray_image = torch.where(subject_mask[..., None], ground_truth, 0.5)
    assert product.score_prompt_adherence(gray_image) <= 0.5 < product.score_prompt_adherence(ground_truth)
    assert measure_background_detail(gray_image, subject_mask) == 0
    assert measure_background_detail(ground_truth, subject_mask) > 0


def test_mask_values_of_one_8_bit_level_are_treated_as_zero(miniature, scene):
    image, binary_mask = scene[0], 1 - scene[1]
    expected, result = (
        sample_with_ipm(build_outpainting_job(miniature, image, mask, "a ball"), steps=3)
        for mask in (binary_mask, binary_mask.clamp(min=1 / 255))
    )
    assert torch.equal(result, expected)
