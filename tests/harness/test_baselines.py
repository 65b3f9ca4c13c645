"""The benchmarks' baselines compute the same thing as Easel, so that their times are comparable."""

from dataclasses import replace

import pytest

from easel.harness.attention_baseline import compare_with_dense_attention
from easel.harness.images import load_stereo_motorcycle
from easel.harness.stock_graph import build_fill_tasks
from easel.imaging.core.geometry import Size


@pytest.mark.parametrize("reference_count", [1, 4])
def test_every_fill_task_inpaints_the_mask_and_little_else(miniature, reference_count):
    image, mask, _ = load_stereo_motorcycle()
    for task in build_fill_tasks(replace(miniature, panel_size=64), reference_count, steps=2).values():
        changed_mask = (task() - image).abs().amax(-1) > 1e-3
        assert changed_mask[mask > 0].float().mean() > 0.95
        assert changed_mask.sum() < 3 * mask.sum()


def test_per_view_attention_matches_dense_attention_in_less_memory():
    row = compare_with_dense_attention(Size(16, 16), 8)
    assert float(row["Largest difference"]) < 1e-5
    assert float(row["Dense MB"]) > float(row["Easel MB"]) > 0
