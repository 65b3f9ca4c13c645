"""Mask or Alpha on Load Image's outputs for a file that the MaskEditor saved."""

from types import SimpleNamespace

import folder_paths
import nodes as stock
import pytest
import torch

from easel.harness.calls import call_node
from easel.harness.images import to_pil_image, to_tensor
from easel.nodes.edit.masks import MaskOrAlpha

MASK_EDITOR_FILENAME = "clipspace-painted-masked-1.png"
USER_MASK = torch.nn.functional.pad(torch.ones(8, 8), (20, 4, 8, 8))


@pytest.fixture
def cutout():
    rgba = torch.rand(24, 32, 4)
    rgba[..., 3] = torch.linspace(-1, 3, 32).clamp(0, 1)
    return rgba


@pytest.fixture
def loaded_inputs(cutout, tmp_path, monkeypatch):
    """Load Image's outputs for `cutout` with `USER_MASK` merged into its alpha, from a directory of unrelated files."""
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    prompt = {
        "1": {"class_type": "LoadImage", "inputs": {"image": MASK_EDITOR_FILENAME}},
        "2": {"inputs": {"mask": ["1", 1]}},
    }
    monkeypatch.setattr(MaskOrAlpha, "hidden", SimpleNamespace(prompt=prompt, unique_id="2"))
    merged, unrelated = cutout.clone(), cutout.clone()
    merged[..., 3] *= 1 - USER_MASK
    unrelated[..., 0] = 0
    to_pil_image(merged).save(tmp_path / MASK_EDITOR_FILENAME)
    to_pil_image(unrelated).save(tmp_path / "unrelated.png")
    (tmp_path / "corrupt.png").write_text("not an image")
    return dict(zip(("image", "mask"), call_node(stock.LoadImage, image=MASK_EDITOR_FILENAME), strict=True))


def assert_inputs_pass_through(inputs):
    image, mask = call_node(MaskOrAlpha, **inputs)
    assert torch.equal(image, inputs["image"])
    assert torch.equal(mask, inputs["mask"])


def test_inputs_pass_through_without_original_file(loaded_inputs):
    assert_inputs_pass_through(loaded_inputs)


@pytest.mark.parametrize("filename", ["pasted/image.png", "cutout.png"])
def test_user_mask_is_separated_from_alpha_of_original_file(loaded_inputs, cutout, tmp_path, filename):
    assert_inputs_pass_through(loaded_inputs)  # a failed search must not be cached
    (tmp_path / "pasted").mkdir()
    to_pil_image(cutout).save(tmp_path / filename)
    image, mask = call_node(MaskOrAlpha, **loaded_inputs)
    assert torch.equal(image[0], to_tensor(to_pil_image(cutout)))
    assert torch.equal(mask[0], USER_MASK)


def test_inputs_pass_through_if_an_opaque_file_also_matches(loaded_inputs, cutout, tmp_path):
    """The mask may equally have been painted on the opaque image from which the cutout was made."""
    to_pil_image(cutout).save(tmp_path / "cutout.png")
    to_pil_image(cutout[..., :3]).save(tmp_path / "opaque.png")
    assert_inputs_pass_through(loaded_inputs)


def test_inputs_pass_through_if_transparent_pixels_differ(loaded_inputs, cutout, tmp_path):
    to_pil_image(cutout * (cutout[..., 3:] > 0)).save(tmp_path / "cutout.png")
    assert_inputs_pass_through(loaded_inputs)


def test_uniform_low_transparency_is_preserved():
    mask = torch.full((1, 8, 8), 15 / 255)
    image, _ = call_node(MaskOrAlpha, image=torch.rand(1, 8, 8, 3), mask=mask, read_as="alpha")
    assert (image[..., 3] == 240 / 255).all()
