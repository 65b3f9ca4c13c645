"""Prompts whose text encoder must see the references: they do, or the fill raises."""

import nodes as stock
import pytest
import torch
from comfy_extras.nodes_edit_model import ReferenceLatent
from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus
from node_helpers import conditioning_set_values

from easel.harness.calls import Checkpoint, call_node, concatenate_jobs
from easel.harness.instruction_models import VisionTextEncoder, build_random_checkpoint
from easel.harness.official_graphs import call_stock_node, encode_official_prompts
from easel.nodes.fill.prompt import LeftRefillPrompt
from easel.nodes.fill.sampling import LeftRefillConditioning, LeftRefillSampler

EACH_VISION_FAMILY = pytest.mark.parametrize("name", ["qwen21", "h3", "fibo2"])
QWEN21 = pytest.mark.parametrize("name", ["qwen21"])


def get_positive_entry(job, **settings):
    return call_node(LeftRefillConditioning, **job | settings)[1][0]


@pytest.fixture
def use_official_prompts(name, checkpoint):
    def replace_prompts(job, images):
        positive, negative, _ = encode_official_prompts(name, checkpoint, images)
        return job | {"positive": positive, "negative": negative, "clip": None}

    return replace_prompts


@EACH_VISION_FAMILY
def test_text_only_prompt_without_clip_is_rejected(build_job):
    with pytest.raises(ValueError, match="has none of this fill's images.*LeftRefill Prompt.*`clip`"):
        get_positive_entry(build_job(), clip=None)


@EACH_VISION_FAMILY
@pytest.mark.parametrize("role", ["positive", "negative"])
def test_prompt_that_cannot_be_encoded_again_is_rejected(checkpoint, build_job, role):
    job = build_job()
    ((embedding, extras),) = job[role]
    for prompt in (call_node(stock.CLIPTextEncode, clip=checkpoint.clip, text="blur"), [(0.5 * embedding, extras)]):
        with pytest.raises(ValueError, match="has none of this fill's images"):
            get_positive_entry(job | {role: prompt})


@pytest.mark.parametrize("name", ["qwen21", "h3"])
def test_latents_appended_to_a_finished_prompt_are_rejected(checkpoint, build_job, image):
    job, latent = build_job(reference=None), call_node(stock.VAEEncode, vae=checkpoint.vae, pixels=image)
    prompts = {
        role: call_node(ReferenceLatent, conditioning=job[role], latent=latent) for role in ("positive", "negative")
    }
    with pytest.raises(ValueError, match="text encoder has not seen"):
        get_positive_entry(job | prompts)


@pytest.mark.parametrize("name", ["qwen21", "h3", "moss", "fibo2"])
def test_prompt_from_the_familys_node_must_have_every_image(build_job, image, use_official_prompts):
    with pytest.raises(ValueError, match="has 1 of this fill's images.*set `show` to `references`"):
        get_positive_entry(use_official_prompts(build_job(), [image]))


@pytest.mark.parametrize("name", ["qwen21", "moss"])
def test_text_only_negative_beside_a_complete_positive_is_rejected(build_job, image, use_official_prompts):
    job = build_job(reference=None)
    with pytest.raises(ValueError, match="has none of this fill's images"):
        get_positive_entry(use_official_prompts(job, [image]), negative=job["negative"])


@QWEN21
def test_prompt_from_the_familys_node_cannot_serve_several_crops(build_job, image, use_official_prompts):
    job = use_official_prompts(concatenate_jobs([build_job(reference=None)] * 2), [image])
    with pytest.raises(ValueError, match="2 crops.*`one_crop`"):
        get_positive_entry(job)


@QWEN21
def test_first_image_of_another_size_is_rejected(checkpoint, build_job, image):
    inputs = {"clip": checkpoint.clip, "vae": checkpoint.vae, "images": {"image_1": image}, "resolution": 128}
    positive, negative, _ = call_stock_node("qwen", "TextEncodeQwenImage21", prompt="", negative_prompt="", **inputs)
    with pytest.raises(ValueError, match="set `resolution` to 0"):
        get_positive_entry(build_job(reference=None), positive=positive, negative=negative)


@QWEN21
def test_prompt_that_bypasses_the_conditioning_node_is_rejected(build_job):
    job = build_job()
    model, _, negative, latent, _ = call_node(LeftRefillConditioning, **job)
    with pytest.raises(ValueError, match="has none of this fill's images"):
        call_node(stock.KSampler, model=model, positive=job["positive"], negative=negative, latent_image=latent)


@QWEN21
def test_later_extras_and_zeroing_survive_encoding(build_job):
    job = build_job()
    job["positive"] = conditioning_set_values(job["positive"], {"strength": 0.5})
    job["negative"] = call_node(stock.ConditioningZeroOut, conditioning=job["positive"])
    _, ((_, extras),), ((negative_embedding, _),), *_ = call_node(LeftRefillConditioning, **job)
    assert extras["strength"] == 0.5
    assert not negative_embedding.any()


@pytest.mark.parametrize("name", ["qwen21", "fibo2"])
def test_each_target_is_encoded_with_its_own_images(build_job, image):
    jobs = [build_job(target, reference=0.5 * target) for target in (image, 1 - image)]
    (embedding, extras), *entries = (get_positive_entry(job) for job in (concatenate_jobs(jobs), *jobs))
    assert embedding.equal(torch.cat([entry[0] for entry in entries]))
    assert not embedding[0].equal(embedding[1])
    assert extras["reference_latents"][0].equal(torch.cat([entry[1]["reference_latents"][0] for entry in entries]))


@pytest.mark.parametrize("name", ["fibo2"])
def test_fibo2_references_keep_the_panels_size(build_job):
    _, extras = get_positive_entry(build_job(), show="target and references")
    assert [latent.shape[-2:] for latent in extras["reference_latents"]] == [(4, 8)] * 2


@pytest.mark.parametrize("name", ["fibo2"])
def test_fibo2_needs_an_instruction(checkpoint, build_job):
    positive, _ = call_node(LeftRefillPrompt, clip=checkpoint.clip, tokens="none", text=" ")
    with pytest.raises(ValueError, match="`text` is empty"):
        get_positive_entry(build_job(), positive=positive)


@pytest.mark.parametrize("name", ["moss"])
def test_moss_prompt_keeps_its_own_reference_method(build_job):
    job = build_job()
    job["positive"] = conditioning_set_values(job["positive"], {"reference_latents_method": "index"})
    assert get_positive_entry(job)[1]["reference_latents_method"] == "index"


@pytest.mark.parametrize("name", ["qwen"])
class TestQwenImageEdit:
    @pytest.fixture
    def checkpoint(self, name):
        model, _, vae = build_random_checkpoint(name)
        return Checkpoint(model, VisionTextEncoder(), vae, text="fill it")

    def test_clip_equals_the_stock_encoder_with_the_same_images(self, checkpoint, build_job, image):
        job, inputs = build_job() | {"steps": 1, "show": "target and references"}, {"clip": checkpoint.clip}
        prompts = {
            role: call_node(TextEncodeQwenImageEditPlus, **inputs, prompt=text, image1=image, image2=0.5 * image)
            for role, text in (("positive", checkpoint.text), ("negative", ""))
        }
        result, expected, text_only = (
            call_node(LeftRefillSampler, **job | overrides)["samples"] for overrides in (inputs, prompts, {})
        )
        assert result.equal(expected)
        assert not result.allclose(text_only, atol=1e-3)

    def test_missing_clip_is_logged(self, build_job, caplog):
        get_positive_entry(build_job())
        assert "text encoder has not seen the references" in caplog.text

    def test_a_fourth_image_is_rejected(self, checkpoint, build_job, image):
        job = build_job(reference=torch.cat([0.5 * image] * 3))
        with pytest.raises(ValueError, match="up to 3 images, and this fill has 4"):
            get_positive_entry(job, clip=checkpoint.clip, show="target and references")
