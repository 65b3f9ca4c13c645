"""Scene discovery, image ordering, cameras.csv parsing and example sampling."""

import math
import random
import unicodedata

import pytest
import torch
from PIL import ExifTags, Image

from easel.harness.calls import call_node
from easel.harness.images import to_pil_image
from easel.harness.miniature.turntables import render_cutout_pair, render_turntable_views
from easel.harness.token_training import write_cutout_pairs
from easel.nodes.train.leftrefill import LoadScenes
from easel.samplers.leftrefill.poses import Pose
from easel.training.leftrefill.cameras import read_cameras
from easel.training.leftrefill.scenes import read_scene
from easel.training.leftrefill.tasks import MATCHING_MASK_PROBABILITY, MAX_CORNER_SHIFT_FRACTION, SceneDataset


def sample_example(directory, task, views=1, seed=0, panel_size=64):
    return SceneDataset(directory, task, views, panel_size).sample_example(random.Random(seed), views)


def summarize_scenes(directory, task, views=1):
    dataset = SceneDataset(directory, task, views, 64)
    return [dataset.summarize_scene(scene) for scene in dataset.scenes]


def test_sequence_chains_targets_to_references_with_their_relative_poses(turntable_directory):
    example = sample_example(turntable_directory, "novel views", views=3)
    left, right = example.canvases.chunk(2, 2)
    assert torch.equal(left[1:], right[:-1])
    assert not example.masks[..., :64].any()
    ground_truth = [pair for seed in range(3) for pair in zip(*render_turntable_views(seed, 4)[1:], strict=True)]

    def find_pose(panel):
        return next(pose for pose, image in ground_truth if (image - panel).abs().max() < 0.01)

    expected = [
        find_pose(target).encode_relative_pose(find_pose(reference))
        for reference, target in zip(left, right, strict=True)
    ]
    assert torch.allclose(example.pose_changes, torch.tensor(expected), atol=1e-4)


@pytest.mark.parametrize(
    "names",
    [
        ("a.png", "B.png"),
        ("Before.png", "After.png"),
        ("RoomBefore.png", "RoomAfter.png"),
        ("roombefore.png", "roomafter.png"),
        ("9.png", "10.png"),
        ("shot.png", "shot (2).png"),
        ("original.png", "edited.png"),
        ("afternoon 1.png", "afternoon 02.png"),
    ],
)
def test_left_to_right_orders_images_by_filename(tmp_path, names):
    for path, name in zip(sorted(write_cutout_pairs(tmp_path, 1).rglob("*.png")), names, strict=True):
        path.rename(path.with_name(name))
    for seed in range(4):
        canvas = sample_example(tmp_path, "left to right", seed=seed, panel_size=128).canvases[0]
        assert torch.allclose(canvas, torch.cat(list(render_cutout_pair(0)), 1), atol=0.01)
    assert not summarize_scenes(tmp_path, "left to right")[0].alphabetical_order


@pytest.mark.parametrize("names", [("a.jpg", "a.png"), ("1-after.png", "2-before.png"), ("01.png", "1.png")])
def test_ambiguous_filename_order_is_rejected(tmp_path, names):
    (tmp_path / "room").mkdir()
    for name in names:
        (tmp_path / "room" / name).touch()
    with pytest.raises(ValueError, match="order of .* in `room` is ambiguous. Name them 1, 2"):
        summarize_scenes(tmp_path, "left to right")


def test_nested_and_symlinked_scenes_are_found_and_skipped_paths_are_reported(tmp_path):
    files = "top/A.GIF top/a.mAsK.Bmp top/b.heic top/2024/may/1.jfif top/2024/may/2.mask.png top/.git/a.png far/1.avif"
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "top" / "empty").mkdir()
    for link, target in {"top/link": "far", "far/back": "top", "top/broken": "nowhere"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    dataset = SceneDataset(tmp_path / "top", "fill", 1, 64)
    views = [view for scene in dataset.scenes for view in dataset.list_views(scene)]
    assert [view.image_path.name for view in views] == ["1.jfif", "A.GIF", "1.avif"]
    assert views[1].mask_path.name == "a.mAsK.Bmp"
    summary, *skipped_lines = dataset.listing[1]
    assert summary == "Used 3 scenes: 3 pictures, 1 masks."
    names = [line.rpartition(": ")[2] for line in skipped_lines]
    assert names == [".git", "b.heic", "broken, link/back", "2024/may/2.mask.png", "empty"]


@pytest.mark.parametrize(
    "text",
    [
        "é.png;22,5;-10;2\nb;0;0;0",
        "é.png\t22.5°\t\N{MINUS SIGN}10°\t2\nb\t0",
        'sep=,\n"é.png","22,5",-10,2\nb,0',
        "Toys,,,\n# Exported\nFile,Azimuth (deg),Elevation,Distance\n,-,-,-\né,22.5,-10,2\nb,0\nTotal,22.5,-10,2",
        "id,distance,elevation,azimuth,file name,remarks\n1,2,-10,22.5,é.png,sharp\n2,0,0,0,b.png,",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_camera_file_is_parsed_in_spreadsheet_dialects(tmp_path, text, encoding):
    (tmp_path / "cameras.csv").write_text(text, encoding)
    first, second = tmp_path / "É.png", tmp_path / "b.png"
    assert read_cameras(tmp_path / "cameras.csv", [first, second]) == {first: Pose(22.5, -10, 2), second: Pose(0)}


def test_unicode_minus_sign_gives_a_negative_angle(tmp_path):
    (tmp_path / "cameras.csv").write_text("a,\N{MINUS SIGN}30,0,0", "utf-8")
    assert read_cameras(tmp_path / "cameras.csv", [tmp_path / "a.png"]) == {tmp_path / "a.png": Pose(-30)}


def test_single_image_scene_uses_perspective_warps_as_references(tmp_path):
    ramp = torch.linspace(0, 1, 256).expand(256, -1)
    to_pil_image(torch.stack([ramp, ramp.T, 0 * ramp], -1)).save(tmp_path / "coordinates.PNG")
    left, right = sample_example(tmp_path, "fill", views=2).canvases.chunk(2, 2)
    assert torch.equal(right[0], right[1])
    assert (left[0] - left[1]).abs().max() > 0.03
    # Each color encodes its pixel's coordinates, so a color difference is a displacement as a fraction of the side.
    assert MAX_CORNER_SHIFT_FRACTION / 4 < (left - right).abs().max() < MAX_CORNER_SHIFT_FRACTION + 2 / 255


def test_fill_samples_object_masks_at_the_expected_rate(tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    mask = torch.zeros(64, 64)
    mask[2:10, 2:10] = 1
    to_pil_image(mask).save(tmp_path / "a.MASK.PNG")
    sample_count = 30
    masks = torch.cat([sample_example(tmp_path, "fill", seed=seed).masks[..., 64:] for seed in range(sample_count)])
    object_mask_count = int((masks[:, 2:10, 2:10].all((1, 2)) & (masks.mean((1, 2)) < 0.15)).sum())
    probability = (1 - MATCHING_MASK_PROBABILITY) / 2
    binomial_std = math.sqrt(sample_count * probability * (1 - probability))
    assert object_mask_count == pytest.approx(sample_count * probability, abs=2 * binomial_std)


def test_examples_are_independent_of_naming_encoding_and_exif_orientation(turntable_directory):
    expected_examples = [sample_example(turntable_directory, "novel views", 3, seed) for seed in range(4)]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for scene in list(turntable_directory.iterdir()):
        rows = (scene / "cameras.csv").read_text().replace("3.png", "3 CAFÉ").splitlines()
        (scene / "cameras.csv").unlink()
        text = "\r\n".join(["File,Azimuth,Elevation,Distance", "", *(f"{row}," for row in rows), ",,,"])
        (scene / "Cameras.CSV").write_text(text, encoding="utf-8-sig")
        rotated = Image.open(scene / "3.png").transpose(Image.Transpose.ROTATE_90)
        rotated.save(scene / unicodedata.normalize("NFD", "3 café.PNG"), exif=exif)
        (scene / "3.png").rename(scene / "._3.png")
    (turntable_directory / "empty").mkdir()
    for seed, expected in enumerate(expected_examples):
        example = sample_example(turntable_directory, "novel views", 3, seed)
        assert torch.equal(example.canvases, expected.canvases)
        assert torch.equal(example.pose_changes, expected.pose_changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.png, 10\n", "toy00001/1.png has no pose. Add the line"),
        ("0.png, 10\n1.png, north", "Line 2 of toy00001/cameras.csv is not a pose"),
        ("0,5\n1,5\n2,5\n3,5", "Every image in toy00001/cameras.csv has the same pose"),
        ("0.png, 10\n0.png, 20", "Line 2 of toy00001/cameras.csv gives 0.png a second pose"),
        ("file,pitch,yaw\n0.png,10,5", "Line 1 of toy00001/cameras.csv is not a pose"),
        ("file,azimuth,pitch\n0.png,10,5", "Line 1 of toy00001/cameras.csv has unknown columns"),
        ("file,azimuth\n0.png,22,5", "Line 2 of toy00001/cameras.csv has more cells than the header"),
    ],
)
def test_invalid_camera_file_is_named_in_the_error(turntable_directory, text, message):
    (turntable_directory / "toy00001" / "cameras.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        summarize_scenes(turntable_directory, "novel views")


def test_scene_with_the_wrong_image_count_is_rejected(turntable_directory):
    with pytest.raises(ValueError, match="`toy00000` has 4 images, and this `left to right` task needs 2"):
        summarize_scenes(turntable_directory, "left to right")


def test_empty_dataset_is_rejected(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="`empty` has 0 scenes"):
        summarize_scenes(tmp_path / "empty", "fill")


def test_mask_file_is_the_alpha_of_a_novel_view_and_not_a_view(turntable_directory):
    for scene in turntable_directory.iterdir():
        for index in range(4):
            Image.new("L", (32, 32)).save(scene / f"{index}.mask.png")
    assert len(read_scene(turntable_directory / "toy00000", has_poses=True)) == 4
    assert sample_example(turntable_directory, "novel views").canvases.min() == 1


def test_loader_fingerprint_changes_only_with_dataset_files(turntable_directory):
    initial_fingerprint = LoadScenes.fingerprint_inputs(folder="toys")
    (turntable_directory / "toy00002" / "Thumbs.db").touch()
    assert LoadScenes.fingerprint_inputs(folder="toys") == initial_fingerprint
    (turntable_directory / "toy00002" / "cameras.csv").write_text("0.png, 5")
    assert LoadScenes.fingerprint_inputs(folder="toys") != initial_fingerprint


@pytest.mark.usefixtures("turntable_directory")
def test_loader_rejects_paths_outside_the_input_directory():
    with pytest.raises(ValueError, match=r"`\.\.`"):
        call_node(LoadScenes, folder="..")
