"""How an empty mask is interpreted, depending on its source node, on a ComfyUI server."""

import pytest
import torch

from easel.harness.images import load_stereo_motorcycle, open_image, to_pil_image, to_tensor
from easel.harness.server import GraphError

IMAGE, MASK, _ = (part[0, 100:300, 280:540] for part in load_stereo_motorcycle())
MARGINS = {"grow": 8, "blend": 16}
UNSURE_LINK = ["fill", 1]


def run_graph(server, nodes, output):
    nodes = nodes | {"save": ("SaveImage", {"images": output, "filename_prefix": "empty-mask"})}
    (path,) = server.run(
        {node_id: {"class_type": node_type, "inputs": inputs} for node_id, (node_type, inputs) in nodes.items()}
    )
    return to_tensor(open_image(path))


@pytest.fixture
def load_image(server, tmp_path):
    def make_node(pixels=IMAGE, mode="RGB", suffix="png"):
        to_pil_image(pixels).convert(mode).save(path := tmp_path / f"image.{suffix}")
        return "LoadImage", {"image": server.upload(path)}

    return make_node


@pytest.fixture
def fill_twice(server, load_image):
    def run_fills(mask_link, **extra_nodes):
        """Run an Aligned Fill whose `unsure` output is empty, then Stitch Canvas on `mask_link`."""
        nodes = {
            "image": load_image(),
            "masked_image": load_image(
                torch.cat([IMAGE, torch.ones_like(MASK)[..., None]], -1) * (1 - MASK[..., None]), "RGBA"
            ),
            "fill": (
                "Easel_AlignedFill",
                {"target": ["masked_image", 0], "mask": ["masked_image", 1], "reference": ["image", 0], **MARGINS},
            ),
            "stitch": (
                "Easel_StitchCanvas",
                {"target": ["fill", 0], "mask": mask_link, "panel_size": 64, "zoom": True, **MARGINS},
            ),
            "crop": ("Easel_CropRight", {"canvas": ["stitch", 0], "layout": ["stitch", 2]}),
        }
        return run_graph(server, nodes | extra_nodes, ["crop", 0])

    return run_fills


def test_empty_unsure_mask_is_accepted_through_other_nodes(fill_twice):
    result = fill_twice(["b", 0], a=("InvertMask", {"mask": UNSURE_LINK}), b=("InvertMask", {"mask": ["a", 0]}))
    assert torch.allclose(result, IMAGE, atol=0.1)


def test_empty_unsure_mask_is_accepted_through_a_loop(server, fill_twice):
    if "EndLoop" not in server.schemas:
        pytest.skip("EndLoop needs ComfyUI 0.36")
    result = fill_twice(
        ["end", 0],
        start=("StartLoop", {"mode": "simple", "mode.num_iterations": 2, "cache_iterations": False}),
        body=("GrowMask", {"mask": UNSURE_LINK, "expand": ["start", 0], "tapered_corners": True}),
        end=("EndLoop", {"output_value": ["body", 0], "accumulate": False}),
    )
    assert torch.allclose(result, IMAGE, atol=0.1)


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "png"), ("P", "png"), ("CMYK", "jpg")])
def test_file_without_alpha_is_rejected_as_a_required_mask(fill_twice, load_image, mode, suffix):
    with pytest.raises(GraphError, match="`mask` is empty. Paint"):
        fill_twice(["file", 1], file=load_image(mode=mode, suffix=suffix))


def place_subject(server, image_node, **inputs):
    widgets = {"width": 128, "height": 128, "scale": 0.6, "x": 0.5, "y": 0.5}
    nodes = {
        "image": image_node,
        "empty_mask": ("SolidMask", {"value": 0, "width": 260, "height": 200}),
        "place": ("Easel_PlaceSubject", {"image": ["image", 0], **widgets, **inputs}),
    }
    return run_graph(server, nodes, ["place", 0])


@pytest.mark.parametrize("input_name", ["mask", "subject_mask"])
@pytest.mark.parametrize(("mode", "suffix"), [("P", "png"), ("CMYK", "jpg")])
def test_file_without_alpha_is_ignored_as_an_optional_mask(server, load_image, mode, suffix, input_name):
    image_node = load_image(mode=mode, suffix=suffix)
    result = place_subject(server, image_node, **{input_name: ["image", 1]})
    assert torch.equal(result, place_subject(server, image_node))


def test_palette_png_without_alpha_is_ignored_as_an_edit_mask(server, load_image):
    inversion = {"steps": 2, "strength": 1, "solver": "ddim", "transform": "none", "seed": 0, "branches": 1}
    prompts = {"positive": ["prompts", 1], "negative": ["prompts", 0]}
    edit = {"model": ["model", 0], "inversion": ["invert", 0], **prompts, "cfg": 1, "editor": "none", "preserve": 1}
    nodes = {
        "image": load_image(IMAGE[:96, :128], "P"),
        "model": ("EaselTest_LoadMiniature", {"multi_view": False}),
        "prompts": ("Easel_EditPrompts", {"clip": ["model", 1], "source_text": "red", "edited_text": "blue"}),
        "encode": ("VAEEncode", {"pixels": ["image", 0], "vae": ["model", 2]}),
        "invert": (
            "Easel_FreeInvInvert",
            {"model": ["model", 0], "latent": ["encode", 0], "source": ["prompts", 0], **inversion},
        ),
        "decode": ("VAEDecode", {"samples": ["edit", 0], "vae": ["model", 2]}),
    }
    result, expected = (
        run_graph(server, nodes | {"edit": ("Easel_FreeInvKSampler", edit | inputs)}, ["decode", 0])
        for inputs in ({"mask": ["image", 1]}, {})
    )
    assert torch.equal(result, expected)


def test_empty_subject_mask_from_any_other_node_is_rejected(server, load_image):
    with pytest.raises(GraphError, match="segmenter found no subject"):
        place_subject(server, load_image(), subject_mask=["empty_mask", 0])
