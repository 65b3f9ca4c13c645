"""`make demo` and `make verify`, on user-supplied files."""

import subprocess
import sys

import pytest
import torch
from PIL import ExifTags, Image

from easel.harness.images import open_image, to_pil_image, to_tensor
from easel.harness.metrics import compute_masked_psnr
from easel.harness.scene_files import read_scenes
from easel.harness.server import build_subprocess_environment
from easel.harness.speed_modes import compare_speed_modes
from easel.nodes.fill.aligned import AlignedFill


def save_scene(directory, scene, names=("target.png", "mask.png", "reference.png")):
    directory.mkdir(parents=True, exist_ok=True)
    for name, pixels in zip(names, scene, strict=True):
        to_pil_image(pixels[0]).save(directory / name)
    return [directory / name for name in names]


def test_demo_inpaints_user_supplied_files(tmp_path, scene):
    files = save_scene(tmp_path / "my café's $HOME", scene)
    options = [f"--{file.stem}={file}" for file in files]
    command = [sys.executable, "-P", "-m", "easel.harness.demo", *options, "--steps=10", f"--output={tmp_path}"]
    stdout = subprocess.check_output(command, env=build_subprocess_environment(), text=True)
    assert "with no model" in stdout
    assert "Not Stable Diffusion" in stdout
    assert "Middlebury" not in stdout
    assert all(Image.open(tmp_path / name).width > 3 * 500 for name in ("demo.png", "demo-model.png"))
    target, mask, reference, aligned, inpainted = (
        to_tensor(open_image(file))[None]
        for file in (*files, tmp_path / "demo-result.png", tmp_path / "demo-model-result.png")
    )
    assert compute_masked_psnr(inpainted, *scene[:2]) > 15
    expected, _, report = AlignedFill.execute(target, mask, grow=8, blend=16, reference=reference).args
    assert report in stdout
    assert torch.allclose(aligned, expected, atol=2 / 255)


def test_read_scenes_handles_mixed_case_exif_rotation_and_extra_files(tmp_path, scene):
    save_scene(tmp_path / "clean", scene)
    irregular_directory, exif = tmp_path / "irregular" / "Café", Image.Exif()
    save_scene(irregular_directory, scene, ("TARGET.PNG", "Mask copy.png", "Reference 1.PNG"))
    exif[ExifTags.Base.Orientation] = 6
    to_pil_image(scene[0][0]).transpose(Image.Transpose.ROTATE_90).save(irregular_directory / "TARGET.PNG", exif=exif)
    (irregular_directory / "target.xmp").touch()
    (irregular_directory.parent / "__MACOSX").mkdir()
    (expected,), (actual,) = read_scenes(tmp_path / "clean"), read_scenes(irregular_directory.parent)
    assert all(
        torch.equal(expected_tensor, actual_tensor)
        for expected_tensor, actual_tensor in zip((*expected[:2], *expected[2]), (*actual[:2], *actual[2]), strict=True)
    )


def test_read_scenes_error_names_the_missing_image(tmp_path, scene):
    save_scene(tmp_path, scene)[1].unlink()
    with pytest.raises(ValueError, match="0 images named mask"):
        read_scenes(tmp_path)


def test_speed_table_has_exact_fast_and_reduced_step_rows_for_each_sampler(small_job, scene):
    cases = [(small_job, *scene[:2])]
    result_means = []

    def compute_metrics(results, ground_truths):
        result_means.append(results.mean((1, 2, 3)))
        return {"Mean": result_means[-1]}

    rows = list(compare_speed_modes(cases, 20, compute_metrics))
    assert [row["Run"].split()[-1] for row in rows] == ["exact", "fast", "steps"] * 2 + ["steps"]
    assert len({row["dB in the hole"] for row in rows}) > 3
    assert [row["Mean"] for row in rows] == [f"{mean.item():.3f}" for mean in result_means]
