"""Reading and filtering image datasets."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from PIL.ImageFilter import BoxBlur

from easel.harness.calls import call_node
from easel.nodes.train.datasets import CollectPictures, LoadPictureFolder
from easel.training.images import read_image_dataset
from easel.training.ipm.filters import filter_subjects


def filter_directory(directory):
    return filter_subjects(read_image_dataset(directory), 0.02, 0.35, 128)


def test_digests_are_independent_of_naming_orientation_and_mask_storage(image_directory):
    expected, exif = sorted(filter_directory(image_directory).retained), Image.Exif()
    assert len(expected) == 3
    exif[ExifTags.Base.Orientation] = 6
    (subdirectory := image_directory / "Été 2.0").mkdir()
    rotated = Image.open(image_directory / "scene0.png").transpose(Image.Transpose.ROTATE_90)
    rotated.save(subdirectory / "Café.v2.PNG", exif=exif)
    Image.open(image_directory / "scene0.mask.png").convert("1").save(subdirectory / "cafe\u0301.v2.MASK.bmp")
    caption = (image_directory / "scene0.txt").read_text().replace(" on ", "\r\non ")
    (subdirectory / "CAFÉ.v2.TXT").write_bytes(f"{caption}\r\n\r\n".encode("utf-8-sig"))
    rgba = Image.open(image_directory / "scene1.png")
    rgba.putalpha(Image.open(image_directory / "scene1.mask.png"))
    rgba.save(image_directory / "scene1.png")
    for path in (*image_directory.glob("scene0*"), image_directory / "scene1.mask.png"):
        path.unlink()
    for system_filename in ("._scene2.png", "Thumbs.db"):
        (image_directory / system_filename).write_bytes(b"\0")
    assert sorted(filter_directory(image_directory).retained) == expected


def test_report_lists_each_dropped_subject_under_its_filter(image_directory):
    image, mask = Image.open(image_directory / "scene0.png"), Image.open(image_directory / "scene0.mask.png")
    cutout = Image.composite(image.convert("RGBA"), Image.new("RGBA", image.size), mask.filter(BoxBlur(2)))
    files = {
        "scene0.mask.Close-Up.png": (mask, "background or too vaguely"),
        "scene0.mask.clouds.90%.png": (mask, "background or too vaguely"),
        "scene0.mask.ball.34%.png": (mask, "confidence under 0.35"),
        "scene0.mask.dot.png": (mask.point(lambda _: 0), "under 2%"),
        "scene0.mask.inverse.png": (mask.point(lambda value: 255 - value), "inverted"),
        "scene0.mask.twin.png": (mask, "a duplicate"),
        "bare.png": (image, "no mask"),
        "cut.png": (cutout, "nothing under the transparent part"),
        "scene1.mask.water bottle.35%.png": (mask, None),
    }
    for name, (contents, _) in files.items():
        contents.save(image_directory / name)
    (image_directory / "cut.txt").write_text("a ball")
    (image_directory / "scene2.txt").write_text("\n")
    lines = filter_directory(image_directory).report.splitlines()
    assert lines[0] == "Kept 3 of 12 subjects."
    assert "Dropped 1, no caption: scene2.mask.png" in lines
    for name, (_, reason) in files.items():
        assert [reason in line for line in lines if name in line] == ([True] if reason else []), name


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        ("scene2.png", lambda path: path.write_bytes(path.read_bytes()[:500]), "scene2.png cannot be read"),
        ("scene2.txt", lambda path: path.write_text("чашка кофе", "cp1251"), "scene2.txt is not UTF-8"),
        ("scene2.mask.png", lambda path: Image.new("L", (64, 32)).save(path), "128x128 but its mask is 64x32"),
        ("scene2.mask.png", lambda path: Image.new("L", (128, 126)).save(path), "128x128 but its mask is 128x126"),
    ],
)
def test_invalid_file_is_named_in_the_error(image_directory, name, corrupt_file, message):
    corrupt_file(image_directory / name)
    with pytest.raises(ValueError, match=message):
        filter_directory(image_directory)


def test_loader_fingerprint_changes_when_an_image_is_deleted(image_directory):
    initial_fingerprint = LoadPictureFolder.fingerprint_inputs("scenes")
    (image_directory / "scene0.png").unlink()
    assert len(call_node(LoadPictureFolder).subjects) == 2
    assert LoadPictureFolder.fingerprint_inputs("scenes") != initial_fingerprint


@pytest.mark.usefixtures("image_directory")
def test_loader_rejects_paths_outside_the_input_directory():
    with pytest.raises(ValueError, match=r"`\.\.`"):
        call_node(LoadPictureFolder, folder="..")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "caption", ["café", "ÉTÉ À PARIS", "crème brûlée, “naïve”, 40 °C", "\N{MINUS SIGN}10", "at \N{MINUS SIGN}5°", ""]
)
def test_utf8_and_utf16_captions_are_decoded(tmp_path, caption, encoding):
    (tmp_path / "a.png").touch()
    (tmp_path / "a.txt").write_text(caption, encoding)
    assert read_image_dataset(tmp_path).subjects[0].caption == caption


@pytest.mark.parametrize(("caption", "encoding", "cause"), [("café", "cp1252", "0xE9"), ("cat", "utf-16-le", "NUL")])
def test_caption_in_an_unsupported_encoding_is_rejected(tmp_path, caption, encoding, cause):
    (tmp_path / "a.png").touch()
    (tmp_path / "a.txt").write_text(caption, encoding)
    with pytest.raises(ValueError, match=rf"a\.txt is not UTF-8.*{cause}"):
        read_image_dataset(tmp_path)


@pytest.mark.parametrize("suffix", [".avif", ".jfif", ".gif", ".png", ".tif"])
def test_gray_level_is_preserved_across_formats_and_bit_depths(tmp_path, suffix):
    gray = np.uint16(100 * 257) if suffix in (".png", ".tif") else np.uint8(100)
    Image.fromarray(np.full((16, 16), gray)).save(tmp_path / f"a{suffix}")
    pixels, _ = read_image_dataset(tmp_path).subjects[0].load_pixels(64)
    assert torch.allclose(pixels, torch.tensor(100 / 255), atol=0.005)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_size_limit_accepts_200_megapixels_and_rejects_over_256(tmp_path):
    Image.new("L", (16320, 12240), 100).save(tmp_path / "a.jpg")
    Image.new("1", (16320, 16320)).save(tmp_path / "b.png")
    pillow_limit = Image.MAX_IMAGE_PIXELS
    within_limit, over_limit = read_image_dataset(tmp_path).subjects
    assert torch.allclose(within_limit.load_pixels(512)[0], torch.full((1530, 2040, 3), 100 / 255), atol=0.005)
    with pytest.raises(ValueError, match="b.png cannot be read .* 256 megapixels"):
        over_limit.load_pixels(512)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_loader_accepts_a_symlinked_directory(image_directory, tmp_path):
    (tmp_path / "input" / "linked").symlink_to(image_directory)
    assert len(call_node(LoadPictureFolder, folder="linked").subjects) == 3


def test_report_counts_symlinked_images_and_lists_skipped_files(image_directory, tmp_path):
    (parent := tmp_path / "input" / "outer").mkdir()
    (parent / "link").symlink_to(image_directory)
    for name in ("phone.heic", "orphan.mask.png"):
        (parent / name).touch()
    summary, unsupported_line, orphan_line = filter_directory(parent).report.splitlines()
    assert summary == "Kept 3 of 3 subjects."
    assert unsupported_line.endswith("phone.heic")
    assert orphan_line.endswith("orphan.mask.png")


@pytest.fixture
def collect_inputs():
    """Three images for Collect Pictures, as a mixture of lists, batches and broadcast values."""
    return {
        "image": [torch.rand(2, 8, 8, 3), torch.rand(1, 6, 9, 4)],
        "subject_mask": [torch.rand(2, 1, 8, 8), torch.rand(6, 9)],
        "caption": [["a", "b"], "c"],
        "tag": ["mug"],
        "confidence": [0.9, 0.1, 0.8],
    }


def test_collected_inputs_are_paired_across_lists_and_batches(collect_inputs):
    retained = filter_subjects(call_node(CollectPictures, **collect_inputs), 0.1, 0.35, 128).retained
    assert [image.caption for image in retained.values()] == ["a", "c"]


def test_caption_count_mismatch_is_rejected(collect_inputs):
    with pytest.raises(ValueError, match=r"has 3 \w+ but `caption` has 2"):
        call_node(CollectPictures, **collect_inputs | {"caption": ["a", "b"]})


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_downsampling_on_load_preserves_the_rgb_of_transparent_pixels(tmp_path, suffix):
    image = Image.new("RGBA", (1501, 1003), (200, 100, 50, 0))
    (image if suffix == ".png" else image.convert("RGB")).save(tmp_path / f"a{suffix}")
    Image.new("L", image.size, 255).save(tmp_path / "a.mask.png")
    pixels, mask = read_image_dataset(tmp_path).subjects[0].load_pixels(64)
    assert 2 * 64 <= len(pixels) < 4 * 64
    assert mask.min() == 1
    assert torch.allclose(pixels, torch.tensor([200, 100, 50]) / 255, atol=0.02)
