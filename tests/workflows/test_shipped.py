"""The shipped workflows, queued on a ComfyUI server."""

import os
import re
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image
from torch.nn.functional import max_pool2d

from easel.embeddings.pretrained import LEFTREFILL_TOKENS
from easel.families.presets import AUTO_CFG
from easel.harness.calls import call_node
from easel.harness.images import load_stereo_motorcycle, open_image, to_pil_image, to_tensor
from easel.harness.metrics import compute_masked_psnr
from easel.harness.miniature.examples import make_held_out_cases
from easel.harness.random_models import get_full_size_sd2_file
from easel.harness.server import GraphError
from easel.harness.workflow_overrides import load_reduced_graph
from easel.harness.workflows import (
    NUMBERED_TEMPLATE_NAMES,
    TEMPLATE_NAMES,
    find_node_id,
    load_graph,
    run_and_load_image,
    set_inputs,
    use_miniature,
    use_stub_loader,
)
from easel.nodes.fill.canvas import StitchCanvas
from easel.nodes.samples import SAMPLES_DIRECTORY


def load_sample(name):
    return to_tensor(open_image(SAMPLES_DIRECTORY / name))[None]


def upload_image(server, image, name="upload.png", **save_options):
    image.save(server.base_directory / name, compress_level=1, **save_options)
    return server.upload(server.base_directory / name)


def load_graph_with_images(server, name, target, mask, reference):
    """Return the workflow `name` with `mask` in the target's alpha channel, as the mask editor saves it."""
    graph, target_image = load_graph(server, name), to_pil_image(target[0])
    target_image.putalpha(to_pil_image(1 - mask[0]))
    for node in graph.values():
        if node["class_type"] == "LoadImage":
            image = target_image if node["_meta"]["title"] == "Target" else to_pil_image(reference[0])
            node["inputs"]["image"] = upload_image(server, image)
    return graph


def load_miniature_graph(server, name, scene, **loader_inputs):
    graph = load_graph_with_images(server, name, *scene)
    use_miniature(server, graph, **loader_inputs)
    return graph


def run_and_load_batch(server, graph):
    return run_and_load_image(server, graph)[None]


def assert_only_masked_region_changed(result, target, mask):
    dilated_mask = max_pool2d(max_pool2d(mask, (49, 1), 1, (24, 0)), (1, 49), 1, (0, 24)) > 0
    change_mask = (result != to_tensor(to_pil_image(target[0]))).any(-1)
    assert change_mask[mask > 0].float().mean() > 0.5
    assert not change_mask[~dilated_mask].any()


@pytest.mark.parametrize(
    "workflow",
    [
        "1-remove-from-photo",
        "2-remove-from-clip",
        "method-aligned-fill-then-paint",
        "method-leftrefill",
        "method-freeinv",
        "method-ipm-scene-sd2",
        "method-ipm-1-train",
        "method-leftrefill-train",
        "method-turntable-2-turn",
    ],
)
def test_main_workflow_uses_the_node_defaults(server, workflow):
    for node in load_graph(server, workflow).values():
        if node["class_type"].startswith("Easel_"):
            for name, (_, options) in server.schemas[node["class_type"]]["input"]["required"].items():
                if "default" in options and not options.get("multiline"):
                    assert node["inputs"][name] == options["default"], name


def load_two_reference_graph(server, scene):
    """Return `method-leftrefill` with a second reference connected, as its note suggests."""
    graph = load_miniature_graph(server, "method-leftrefill", scene, multi_view=True)
    second_loader = graph["second"] = deepcopy(graph[find_node_id(graph, "Reference")])
    second_loader["_meta"]["title"] = "Reference 2"
    set_inputs(graph, "Easel_StitchCanvas", reference_2=["second", 0], cutout_mask_2=["second", 1])
    return graph


@pytest.mark.parametrize("kind", ["one reference", "two references", "attention map"])
def test_workflow_inpaints_the_mask_from_its_references(server, scene, kind):
    def run_workflow(*images):
        if kind == "attention map":
            graph = load_miniature_graph(server, "method-leftrefill-attention-map", images, multi_view=True)
        elif kind == "two references":
            graph = load_two_reference_graph(server, images)
        else:
            graph = load_miniature_graph(server, "method-leftrefill", images)
        set_inputs(
            graph, "Easel_LeftRefillAttention" if kind == "attention map" else "Easel_LeftRefillSampler", steps=8
        )
        return run_and_load_batch(server, graph)

    target, mask, reference = scene
    result, recolored_result = run_workflow(target, mask, reference), run_workflow(target, mask, reference.flip(-1))
    assert_only_masked_region_changed(result, target, mask)
    assert compute_masked_psnr(result, target, mask) > compute_masked_psnr(recolored_result, target, mask) + 3


@pytest.mark.parametrize("name", ["3-fill-with-qwen", "4-fill-with-klein", "method-fill-with-qwen-2509"])
def test_reference_latent_fill_changes_only_the_masked_region(server, name):
    target = load_sample("easel-obstructed.png")
    result = run_and_load_batch(server, load_reduced_graph(server, name, side_length=256, steps=1))
    assert_only_masked_region_changed(result, target[..., :3], (target[..., 3] < 1).float())


def test_photo_removal_removes_the_rocket_with_one_photo(server):
    graph, target = load_graph(server, "1-remove-from-photo"), load_sample("easel-rocket.png")
    result, mask = run_and_load_batch(server, graph), (target[..., 3] < 1).float()
    assert "reference" not in graph[find_node_id(graph, "Easel_AlignedFill")]["inputs"]
    assert_only_masked_region_changed(result, target[..., :3], mask)
    fuselage, sky = ((0, slice(140, 300), slice(left, left + 10), slice(3)) for left in (317, 360))
    assert (target[fuselage] - target[sky]).abs().mean() > 0.2
    assert (result[fuselage] - target[sky]).abs().mean() < 0.03


def test_photo_removal_takes_a_second_photo_once_its_loader_is_enabled(server):
    target, ground_truth = load_sample("easel-obstructed.png"), load_stereo_motorcycle()[0]
    graph = load_graph(server, "1-remove-from-photo", enable_bypassed=True)
    set_inputs(graph, "Target", image="easel-obstructed.png")
    result, mask = run_and_load_batch(server, graph), (target[..., 3] < 1).float()
    assert_only_masked_region_changed(result, target[..., :3], mask)
    assert compute_masked_psnr(target[..., :3], ground_truth, mask) < 12  # the input is obstructed
    assert compute_masked_psnr(result, ground_truth, mask) > 19


@pytest.mark.parametrize("is_confident", [True, False])
def test_model_runs_only_if_the_unsure_mask_is_not_empty(server, count_forward_passes, is_confident):
    ground_truth, mask, other_view = load_stereo_motorcycle()
    target = ground_truth * (1 - mask[..., None])
    graph = load_miniature_graph(
        server, "method-aligned-fill-then-paint", (target, mask, ground_truth if is_confident else other_view)
    )
    inputs = {"model": [find_node_id(graph, "LoadMiniature"), 0]}
    graph["log"] = {"class_type": "EaselTest_LogPasses", "inputs": inputs, "_meta": {"title": "Log"}}
    set_inputs(graph, "Easel_LeftRefillSampler", model=["log", 0], steps=2)
    initial_pass_count = count_forward_passes()
    result = run_and_load_batch(server, graph)
    assert (count_forward_passes() == initial_pass_count) == is_confident
    assert (compute_masked_psnr(result, ground_truth, mask) > 40) == is_confident


@pytest.mark.parametrize("name", ["3-fill-with-qwen", "method-fill-with-qwen-2509"])
def test_qwen_template_gives_its_text_encoder_a_single_crop(server, name):
    graph = load_graph(server, name)
    widgets = graph[find_node_id(graph, "Easel_StitchCanvas")]["inputs"]
    widgets = {name: value for name, value in widgets.items() if not isinstance(value, list)} | {"panel_size": 128}
    image, mask = load_stereo_motorcycle()[0], torch.zeros(1, 500, 741)
    mask[:, 100:130, 100:130], mask[:, 370:400, 600:630] = 1, 1
    assert len(call_node(StitchCanvas, target=image, mask=mask, **widgets)[3]) == 1
    assert len(call_node(StitchCanvas, target=image, mask=mask, **widgets | {"one_crop": False})[3]) == 2


def test_controlnet_and_lora_each_change_the_result(server, scene):
    graph = load_miniature_graph(server, "method-leftrefill-controlnet", scene)
    graph[find_node_id(graph, "ControlNetLoader")].update(class_type="EaselTest_LoadMiniatureControlNet", inputs={})
    model = find_node_id(graph, "LoadMiniature")
    lora = {"model": [model, 0], "clip": [model, 1], "lora_name": "style.safetensors"}
    lora |= {"strength_model": 1, "strength_clip": 1}
    graph["lora"] = {"class_type": "LoraLoader", "inputs": lora, "_meta": {"title": "LoraLoader"}}
    set_inputs(graph, "Easel_LeftRefillPrompt", clip=["lora", 1])
    set_inputs(graph, "Easel_LeftRefillSampler", model=["lora", 0], steps=2)
    combined_result = run_and_load_batch(server, graph)
    set_inputs(graph, "LoraLoader", strength_model=0)
    controlnet_only = run_and_load_batch(server, graph)
    set_inputs(graph, "ControlNetApplyAdvanced", strength=0)
    assert not torch.equal(combined_result, controlnet_only)
    assert not torch.equal(controlnet_only, run_and_load_batch(server, graph))


@pytest.mark.parametrize(
    ("name", "family"), [("method-leftrefill-sdxl", "sdxl"), ("method-leftrefill-flux-fill", "flux")]
)
def test_sdxl_and_flux_workflows_run_on_narrow_random_models(server, scene, name, family):
    graph = load_graph_with_images(server, name, *scene)
    use_stub_loader(graph, "RandomModel", family=family)
    set_inputs(graph, "Easel_StitchCanvas", panel_size=64)
    set_inputs(graph, "Easel_LeftRefillSampler", steps=2)
    assert_only_masked_region_changed(run_and_load_batch(server, graph), *scene[:2])


def test_exif_rotated_reference_gives_the_same_result(server, scene):
    graph, exif = load_miniature_graph(server, "method-leftrefill", scene), Image.Exif()
    set_inputs(graph, "Easel_LeftRefillSampler", steps=2)
    expected = run_and_load_batch(server, graph)
    exif[ExifTags.Base.Orientation] = 6
    rotated_reference = to_pil_image(scene[2][0]).transpose(Image.Transpose.ROTATE_90)
    set_inputs(graph, "Reference", image=upload_image(server, rotated_reference, "Café.PNG", exif=exif))
    assert torch.equal(run_and_load_batch(server, graph), expected)


def test_empty_mask_error_tells_the_user_to_paint(server, scene):
    graph = load_miniature_graph(server, "method-leftrefill", scene)
    set_inputs(graph, "Target", image=upload_image(server, to_pil_image(scene[0][0])))
    with pytest.raises(GraphError, match="Easel_StitchCanvas: `mask` is empty. Paint"):
        server.run(graph)


@pytest.mark.full_size
def test_full_size_checkpoint_runs_with_the_authors_tokens(server):
    if "LEFTREFILL_CHECKPOINT" in os.environ:  # otherwise the node downloads them
        (server.base_directory / "models" / "embeddings").mkdir(parents=True, exist_ok=True)
        local_tokens_path = server.base_directory / "models" / "embeddings" / LEFTREFILL_TOKENS.original_filename
        shutil.copy(Path(os.environ["LEFTREFILL_CHECKPOINT"]), local_tokens_path)
    target, mask, reference = load_stereo_motorcycle()
    graph = load_graph_with_images(server, "method-leftrefill", target, mask, reference)
    set_inputs(graph, "CheckpointLoaderSimple", ckpt_name=server.add_model("checkpoints", get_full_size_sd2_file()))
    set_inputs(graph, "Easel_LeftRefillSampler", steps=2)
    result = run_and_load_batch(server, graph)
    assert result.shape == (1, 500, 741, 3)
    assert_only_masked_region_changed(result, target, mask)
    assert (server.base_directory / "models" / "embeddings" / LEFTREFILL_TOKENS.cached_filename).is_file()


def test_paste_in_takes_the_reference_colors_and_stays_inside_the_mask(server, scene):
    target, mask, reference = scene
    subject = make_held_out_cases(1).subject[..., None]
    desaturated_target = torch.lerp(
        target, target.mean(-1, keepdim=True), 0.6 * subject
    )  # the subject is 60% desaturated
    result, recolored_result = (
        run_and_load_batch(
            server,
            load_miniature_graph(server, "method-freeinv-paste-in", (desaturated_target, mask, reference_variant)),
        )
        for reference_variant in (reference, reference.flip(-1))
    )
    assert_only_masked_region_changed(result, desaturated_target, mask)
    scores = [
        compute_masked_psnr(image, target, subject[..., 0]) for image in (result, recolored_result, desaturated_target)
    ]
    assert scores[0] > max(scores[1:]) + 1


def test_turntable_workflow_loads_the_training_workflow_output(server):
    training_graph, turntable_graph = (
        load_graph(server, name) for name in ("method-turntable-1-train", "method-turntable-2-turn")
    )
    for graph in (training_graph, turntable_graph):
        use_stub_loader(graph, "LoadMiniature", multi_view=False)
    set_inputs(training_graph, "Easel_LoadScenes", panel_size=64)
    set_inputs(training_graph, "Easel_TrainLeftRefill", steps=1, batch=1)
    server.run(training_graph)
    set_inputs(turntable_graph, "Easel_NovelViews", steps=2)
    assert sorted(path.suffix for path in server.run(turntable_graph)) == [".png"] * 8 + [".webp"]


@pytest.mark.parametrize("name", [name for name in TEMPLATE_NAMES if name.endswith("train")])
def test_training_template_displays_the_path_of_each_saved_file(server, name):
    graph = load_reduced_graph(server, name, side_length=64, steps=1)
    (save_node,) = (node for node in graph.values() if "name" in node["inputs"])
    save_node["inputs"]["name"] = name
    server.run(graph)
    saved_files = list(server.base_directory.rglob(f"{name}_*.safetensors"))
    reports = "\n".join(server.get_last_reports())
    assert saved_files
    assert not [file for file in saved_files if str(file) not in reports]


@pytest.mark.parametrize("name", [name for name in NUMBERED_TEMPLATE_NAMES if name[0] in "13456"])
def test_numbered_photo_template_compares_the_input_with_the_saved_image(server, name):
    graph = load_reduced_graph(server, name, side_length=128, steps=1)
    (filename,) = (
        node["inputs"]["image"] for node in graph.values() if node["_meta"]["title"] in ("Target", "Picture")
    )
    result = run_and_load_image(server, graph)
    (entry,) = server.get("history?max_items=1").values()
    slider = entry["outputs"][find_node_id(graph, "Before and after")]
    before, after = (
        to_tensor(open_image(server.base_directory / "temp" / slider[output_name][0]["filename"]))
        for output_name in ("a_images", "b_images")
    )
    assert (before - load_sample(filename)[0, ..., :3]).abs().mean() < 0.01  # JPEG decoders differ
    assert torch.equal(after, result)


# In the excluded template a preview would run the sampler even when `unsure` is empty.
@pytest.mark.parametrize("name", [name for name in TEMPLATE_NAMES if name != "method-aligned-fill-then-paint"])
def test_every_node_with_automatic_cfg_has_its_report_displayed(server, name):
    graph = load_graph(server, name)
    displayed = [node["inputs"]["source"] for node in graph.values() if node["class_type"] == "PreviewAny"]
    reports = [
        [node_id, server.schemas[node["class_type"]]["output_name"].index("report")]
        for node_id, node in graph.items()
        if node["inputs"].get("cfg") == AUTO_CFG
    ]
    assert not [report for report in reports if report not in displayed]


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_every_reference_has_its_alpha_connected(server, name):
    for node in load_graph(server, name).values():
        for socket, link in node["inputs"].items():
            if re.fullmatch(r"reference(_\d)?", socket):
                assert node["inputs"][socket.replace("reference", "cutout_mask")] == [link[0], 1]


def test_transparent_reference_pixels_do_not_affect_the_result(server, scene):
    graph, results = load_two_reference_graph(server, scene), []
    set_inputs(graph, "Easel_LeftRefillSampler", steps=2)
    alpha = torch.ones(128, 128).triu(-60)[..., None]
    for hidden_value in (0.0, 1.0):
        image = to_pil_image(torch.cat([scene[2][0].where(alpha > 0, hidden_value), alpha], -1))
        for title in ("Reference", "Reference 2"):
            set_inputs(graph, title, image=upload_image(server, image))
        results.append(run_and_load_batch(server, graph))
    assert torch.equal(*results)


def test_oversized_output_is_rejected_before_sampling(server):
    graph = load_graph(server, "method-ipm-scene-sd2")
    use_stub_loader(graph, "LoadMiniature", multi_view=False)
    set_inputs(graph, "Subject", image=upload_image(server, Image.new("RGB", (2000, 2000))))
    set_inputs(graph, "Easel_PlaceSubject", scale=0.1)
    graph = {node_id: node for node_id, node in graph.items() if not node["class_type"].startswith("Preview")}
    response = server.post("prompt", {"prompt": graph}).json()
    with pytest.raises(GraphError, match="limit of 256 megapixels"):
        server.wait_for_outputs(response)
    (entry,) = server.get(f"history/{response['prompt_id']}").values()
    executed_ids = dict(entry["status"]["messages"])["execution_error"]["executed"]
    assert find_node_id(graph, "Easel_IPMInitLatent") not in executed_ids
