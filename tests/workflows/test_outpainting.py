"""The outpainting templates and their training templates, queued on a ComfyUI server."""

import pytest
import torch

from easel.harness.images import open_image, to_pil_image, to_tensor
from easel.harness.miniature.products import make_held_out_product
from easel.harness.workflow_overrides import load_reduced_graph
from easel.harness.workflows import (
    find_node_id,
    load_graph,
    run_and_load_image,
    set_input_image,
    set_inputs,
    use_stub_loader,
)
from easel.nodes.samples import SAMPLES_DIRECTORY

PRODUCT = make_held_out_product(0)


def load_miniature_graph(server, name):
    graph = load_graph(server, name)
    use_stub_loader(graph, "LoadMiniature", multi_view=False)
    return graph


def load_product_graph(server, name="method-ipm-scene-sd2"):
    graph = load_miniature_graph(server, name)
    set_input_image(server, graph, "Subject", PRODUCT.cutout_rgba[0])
    set_inputs(graph, "Easel_PlaceSubject", width=128, height=128, scale=0.2)
    set_inputs(graph, "Scene", text=PRODUCT.scene.caption)
    return graph


def test_outpainting_follows_the_prompt_and_preserves_every_subject_pixel(server):
    result, cutout = (
        run_and_load_image(server, load_product_graph(server)),
        to_tensor(to_pil_image(PRODUCT.cutout_rgba[0])),
    )
    rows, columns = cutout[..., 3].nonzero().T
    subject_rgba = cutout[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    windows = result.unfold(0, subject_rgba.shape[0], 1).unfold(1, subject_rgba.shape[1], 1).movedim(2, -1)
    center = [(length - 1) // 2 for length in windows.shape[:2]]
    central_windows = windows[center[0] - 2 : center[0] + 3, center[1] - 2 : center[1] + 3]
    assert ((central_windows == subject_rgba[..., :3]) | (subject_rgba[..., 3:] == 0)).flatten(2).all(2).any()
    assert len(result) > 128
    assert PRODUCT.score_prompt_adherence(result) >= 0.5


def test_trained_policy_is_saved_loaded_and_applied(server):
    training_graph = load_miniature_graph(server, "method-ipm-1-train")
    set_inputs(training_graph, "Easel_TrainIPM", steps=2, size=64)
    for stale_file in server.base_directory.rglob("policy_*"):  # other tests share the server
        stale_file.unlink()
    server.run(training_graph)
    (policy_file,) = server.base_directory.rglob("policy_*")
    policy_file.unlink()
    for _ in range(2):  # the first run saves the file again, and the second is cached
        server.run(training_graph)
    assert list(server.base_directory.rglob("policy_*")) == [policy_file]
    graph = load_product_graph(server, "method-ipm-2-paint")
    set_inputs(graph, "Easel_IPMInitLatent", steps=4)
    policy_result = run_and_load_image(server, graph)
    del graph[find_node_id(graph, "Easel_IPMInitLatent")]["inputs"]["policy"]
    assert not torch.equal(run_and_load_image(server, graph), policy_result)


def test_policy_trains_on_images_from_the_graph(server):
    graph = load_reduced_graph(server, "method-ipm-1-train", side_length=64, steps=1)
    set_inputs(graph, "Easel_TrainIPM", pictures=[find_node_id(graph, "Easel_CollectPictures"), 0])
    set_inputs(graph, "Easel_SaveIPMPolicy", name="collected")
    assert server.run(graph)
    assert list(server.base_directory.rglob("collected_001.safetensors"))


@pytest.mark.parametrize("name", ["9-extend-a-photo", "method-ipm-extend-sd2"])
def test_extending_an_image_preserves_every_original_pixel(server, name):
    image = to_tensor(open_image(SAMPLES_DIRECTORY / "easel-cat.jpg"))
    graph = load_reduced_graph(server, name, side_length=64, steps=2)
    set_input_image(server, graph, "Photo", image)  # as PNG, since Load Image decodes a JPEG differently from Pillow
    set_inputs(graph, "Easel_PlaceSubject", x=0)
    result, (height, width) = run_and_load_image(server, graph), image.shape[:2]
    assert len(result) == height
    assert result.shape[1] > 1.2 * width
    assert torch.equal(result[:, :width], image)


@pytest.mark.parametrize(
    "name", ["7-product-on-your-photo", "method-product-on-photo-sd2", "method-product-on-photo-klein"]
)
def test_product_placement_changes_no_distant_pixel(server, name):
    image = to_tensor(open_image(SAMPLES_DIRECTORY / "easel-set.jpg"))
    graph = load_reduced_graph(server, name, side_length=128, steps=2)
    set_input_image(server, graph, "Background", image)
    set_inputs(graph, "Easel_PlaceOnPhoto", scale=0.15, y=0.5, reach=1)
    shadow, result = (to_tensor(open_image(file)) for file in sorted(server.run(graph)))
    change_mask = (result != image).any(-1)
    assert shadow.shape == image.shape
    assert change_mask[480:520, 730:770].float().mean() > 0.9
    change_mask[200:800, 450:1050] = False
    assert not change_mask.any()


def test_tiled_refinement_has_the_requested_size_and_preserves_the_subject(server):
    graph = load_reduced_graph(server, "method-refine-in-tiles", side_length=64, steps=2)
    refined = run_and_load_image(server, graph)
    restore_node_id = find_node_id(graph, "Easel_RestoreSubject")
    set_inputs(graph, "SaveImage", images=[restore_node_id, 0])
    change_mask = (run_and_load_image(server, graph) != refined).any(-1)
    graph["mask"] = {"class_type": "MaskToImage", "inputs": {"mask": [restore_node_id, 1]}, "_meta": {"title": "Mask"}}
    set_inputs(graph, "SaveImage", images=["mask", 0])
    subject_mask = run_and_load_image(server, graph)[..., 0]
    assert change_mask.shape == (128, 256)
    assert change_mask[subject_mask == 0].float().mean() > 0.5
    assert (subject_mask == 1).sum() > 1000
    assert not change_mask[subject_mask == 1].any()
