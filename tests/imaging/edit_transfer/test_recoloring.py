import pytest
import skimage.data
import torch

from easel.harness.synthetic_edits import (
    compute_iou,
    make_ellipse_mask,
    run_paste_edit,
    select_distant_pixels,
    simulate_editor_output,
)
from easel.imaging.core.filters import gaussian_blur
from easel.imaging.core.geometry import Size
from easel.imaging.core.resize import resize_tensor

SIZE, RESULT_SIZE = Size(240, 320), Size(120, 160)
GRAVEL = torch.from_numpy(skimage.data.gravel())[:240, :320, None] / 255
OBJECT_MASK, DISTRACTOR_MASK = make_ellipse_mask(SIZE, radius=0.25), make_ellipse_mask(SIZE, 0.1, 0.2, 0.1)
RED, BLUE = torch.tensor([0.9, 0.1, 0.1]), torch.tensor([0.1, 0.2, 0.9])


def render_scene(color):
    """Return a textured object of `color`, and a red distractor, on gray gravel."""
    shading = 0.6 + 0.4 * GRAVEL
    background = torch.where(DISTRACTOR_MASK[..., None], RED * shading, GRAVEL)
    return torch.where(OBJECT_MASK[..., None], color * shading, background)


def test_a_blurred_and_shifted_color_change_is_confined_to_the_object():
    original, expected = render_scene(RED), render_scene(BLUE)
    spilled = original + torch.from_numpy(gaussian_blur((expected - original).numpy(), 4)).roll(6, 1)
    result, alpha = resize_tensor(spilled, RESULT_SIZE).clamp(0, 1), torch.rand(*SIZE, 1)
    image, mask = run_paste_edit(torch.cat([original, alpha], -1), result, recolour=True)
    assert compute_iou(mask > 0.5, OBJECT_MASK) > 0.97
    assert not mask[select_distant_pixels(OBJECT_MASK)].any()
    assert torch.equal(image[..., 3:], alpha)
    assert torch.equal(image[..., :3][mask == 0], original[mask == 0])
    baseline_error = (run_paste_edit(original, result)[0] - expected).square().mean()
    assert (image[..., :3] - expected).square().mean() < baseline_error / 4


@pytest.mark.parametrize(
    "edited", [render_scene(RED), render_scene(BLUE), 1 - render_scene(RED)], ids=["unchanged", "exact", "global"]
)
def test_recolor_mode_has_no_effect_without_color_spill(edited):
    original, result = render_scene(RED), simulate_editor_output(edited, RESULT_SIZE)
    assert torch.equal(run_paste_edit(original, result, recolour=True)[0], run_paste_edit(original, result)[0])


@pytest.mark.parametrize("size", [(1, 1), (2, 90), (17, 23), (40, 40)])
def test_a_tiny_or_flat_image_is_recolored(size):
    original, result = torch.full((2, *size, 3), 0.2)
    result[:8, :8, 0] = 0.9
    assert run_paste_edit(original, result, recolour=True)[0][0, 0, 0] > 0.8
