"""The editing workflows, queued on a ComfyUI server."""

from dataclasses import replace

import pytest
import torch
from comfy_api.latest import InputImpl
from PIL import Image, ImageOps

from easel.harness.images import to_pil_image, to_tensor
from easel.harness.metrics import compute_psnr
from easel.harness.miniature.edits import classify_colors, make_held_out_edit
from easel.harness.miniature.render import render_scene
from easel.harness.workflows import load_graph, run_and_load_image, set_input_video, set_inputs, use_stub_loader
from easel.imaging.pipelines.edit_transfer.pipeline import DEFAULT_BLEND
from easel.nodes.samples import SAMPLES_DIRECTORY

CASE = make_held_out_edit(0)


def load_edit_graph(server, name, loader="LoadMiniature", **loader_inputs):
    graph = load_graph(server, name)
    use_stub_loader(graph, loader, **loader_inputs or {"multi_view": False})
    set_inputs(graph, "ImageScaleToTotalPixels", megapixels=128**2 / 1024**2)
    if name != "method-freeinv-reconstruct":
        set_inputs(graph, "Easel_EditPrompts", source_text=CASE.scene.caption, edited_text=CASE.edited_scene.caption)
    if name != "method-freeinv-clip":
        to_pil_image(CASE.source_image).save(server.base_directory / "scene.png")
        set_inputs(graph, "Picture", image=server.upload(server.base_directory / "scene.png"))
    return graph


def test_second_edit_reuses_the_cached_inversion(server, count_forward_passes):
    graph = load_edit_graph(server, "method-freeinv")
    graph["count"] = {
        "class_type": "EaselTest_LogPasses",
        "inputs": {"model": ["LoadMiniature", 0]},
        "_meta": {"title": ""},
    }
    set_inputs(graph, "Easel_FreeInvInvert", model=["count", 0])
    initial_pass_count = count_forward_passes()  # other tests share the server
    result = run_and_load_image(server, graph)
    unchanged_mask = (result == to_tensor(to_pil_image(CASE.source_image))).all(-1)
    assert CASE.is_edit_applied(result)
    assert unchanged_mask[CASE.background].float().mean() > 0.8

    pass_count = count_forward_passes()
    set_inputs(graph, "Easel_EditPrompts", edited_text=CASE.scene.caption.replace(CASE.scene.solids[0].shape, "cube"))
    assert (run_and_load_image(server, graph) - CASE.source_image).abs().max() > 0.3
    assert count_forward_passes() == pass_count == initial_pass_count + 16


def load_short_edit_graph(server, image, filename="scene.png", name="method-freeinv", *loader, **loader_inputs):
    """Return the workflow `name` at 6 steps, with the PIL `image` as its input."""
    graph = load_edit_graph(server, name, *loader, **loader_inputs)
    image.save(server.base_directory / "input" / filename)
    set_inputs(graph, "Picture", image=filename)
    set_inputs(graph, "Easel_FreeInvInvert", steps=6)
    return graph


def resize_source_image(width, height):
    return ImageOps.fit(to_pil_image(CASE.source_image), (width, height), Image.Resampling.LANCZOS)


def compute_change_mask(result, image):
    return (result[..., :3] != to_tensor(image.convert("RGB"))).any(-1)


def test_edit_preserves_image_size_and_alpha(server):
    image, alpha = resize_source_image(1200, 900), Image.linear_gradient("L").resize((1200, 900))
    image.putalpha(alpha)
    result = run_and_load_image(server, load_short_edit_graph(server, image))
    assert result.shape == (900, 1200, 4)
    assert torch.equal(result[..., 3], to_tensor(image)[..., 3])
    assert 0.02 < compute_change_mask(result, image).float().mean() < 0.4


@pytest.mark.parametrize("opacity", [1.0, 0.7])
def test_edit_is_confined_to_the_mask_plus_blend_margin(server, opacity):
    image, mask = to_pil_image(CASE.source_image), torch.zeros(128, 128)
    mask[:, 39:68] = opacity
    image.putalpha(to_pil_image(1 - mask))
    result = run_and_load_image(server, load_short_edit_graph(server, image, "clipspace-painted-masked-1.png"))
    columns = compute_change_mask(result, image).any(0).nonzero()
    assert result.shape[-1] == 3
    assert columns.min() >= 39 - DEFAULT_BLEND
    assert columns.max() <= 67 + DEFAULT_BLEND
    subject_mask = (CASE.views[0][1] == 1) & (mask > 0)
    assert (classify_colors(result) == classify_colors(CASE.views[1][0]))[subject_mask].float().mean() > 0.7


def test_global_edit_reaches_the_image_border(server):
    image = resize_source_image(300, 220)  # scaled to 149x110, which VAE Encode crops to a multiple of 8
    graph = load_short_edit_graph(server, image)
    dark_scene = replace(CASE.scene, floor=replace(CASE.scene.floor, color_name="coal"))
    set_inputs(graph, "Easel_EditPrompts", edited_text=dark_scene.caption)
    set_inputs(graph, "Easel_FreeInvKSampler", preserve=0.3)
    change = (run_and_load_image(server, graph) - to_tensor(image)).abs().amax(-1)
    for oriented_change in (change, change.flip(0), change.T, change.T.flip(0)):
        assert oriented_change[0].mean() > 0.7 * oriented_change[16].mean() > 0.03


def test_identical_prompts_change_no_pixel(server):
    image = resize_source_image(300, 220)
    graph = load_short_edit_graph(server, image)
    set_inputs(graph, "Easel_EditPrompts", edited_text=CASE.scene.caption)
    assert not compute_change_mask(run_and_load_image(server, graph), image).any()


@pytest.mark.parametrize("size", [(1280, 720), (160, 90)])
def test_video_edit_preserves_size_frame_rate_audio_and_frames_without_the_subject(server, size):
    empty_scene = replace(CASE.scene, solids=(replace(CASE.scene.solids[0], size=1e-3),))
    empty_frame = render_scene(empty_scene, CASE.camera, 90, 160)[0]
    subject_frame = render_scene(CASE.scene, CASE.camera, 90, 160)[0]
    frames = torch.stack(
        [to_tensor(to_pil_image(frame).resize(size)) for frame in (subject_frame, subject_frame, empty_frame)]
    )
    audio = {"waveform": 0.5 * torch.arange(12000).mul(0.05).sin()[None, None], "sample_rate": 48000}
    graph = load_edit_graph(server, "method-freeinv-clip")
    input_waveform = (
        InputImpl.VideoFromFile(str(set_input_video(server, graph, frames, audio))).get_components().audio["waveform"]
    )
    set_inputs(graph, "Easel_FreeInvInvert", steps=6)
    (output_path,) = server.run(graph)
    edited = InputImpl.VideoFromFile(str(output_path)).get_components()
    assert edited.images.shape == frames.shape
    assert edited.frame_rate == 12
    assert edited.audio["sample_rate"] == 48000
    assert edited.audio["waveform"].std() > 0.9 * input_waveform.std()
    changed_fractions = ((edited.images - frames).abs().amax(-1) > 0.3).float().mean((1, 2))
    assert changed_fractions[:2].min() > 0.005
    assert changed_fractions[2] == 0


def test_flux_workflow_edits_on_a_narrow_random_model(server):
    image = resize_source_image(300, 220)
    image.putalpha(200)
    graph = load_short_edit_graph(server, image, "scene.png", "method-freeinv-flux", "RandomModel", family="flux")
    set_inputs(graph, "Easel_FreeInvInvert", steps=2)
    result = run_and_load_image(server, graph)
    assert compute_change_mask(result, image).any()
    assert torch.equal(result[..., 3], to_tensor(image)[..., 3])


def test_custom_samplers_reconstruct_the_source_image(server):
    graph = load_edit_graph(server, "method-freeinv-reconstruct")
    set_inputs(graph, "CLIPTextEncode", text=CASE.scene.caption)
    assert compute_psnr(run_and_load_image(server, graph)[None], CASE.source_image[None]) > 25


def test_video_removal_erases_the_text_and_preserves_size_frame_rate_and_audio(server):
    (output_path,) = server.run(load_graph(server, "2-remove-from-clip"))
    original, result = (
        InputImpl.VideoFromFile(str(filename)).get_components()
        for filename in (SAMPLES_DIRECTORY / "easel-logo.mp4", output_path)
    )
    assert result.images.shape == original.images.shape
    assert result.frame_rate == original.frame_rate
    assert result.audio["waveform"].var().item() == pytest.approx(original.audio["waveform"].var().item(), rel=0.1)
    input_mask = to_tensor(Image.open(SAMPLES_DIRECTORY / "easel-logo-mask.png").convert("L")) > 0.5
    text_mask = input_mask & (original.images.amin((0, 3)) > 0.8)  # white in every frame
    assert text_mask.sum() > 200
    assert (result.images[:, text_mask].amin(-1) > 0.8).float().mean() < 0.1
