"""Jobs under TorchCompileModel, whose graph captures the first call's transformer options."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from comfy_extras.nodes_torch_compile import TorchCompileModel

from easel.harness.calls import call_node
from easel.harness.editing import build_edit_job, sample_edited_latent
from easel.tests.jobs.conftest import INJECTING_UNET_EDITORS, JOBS


@pytest.fixture(scope="module")
def executed_graphs():
    return []


@pytest.fixture(scope="module")
def compiled_model(multi_view, executed_graphs):
    """The stock node's model, traced as usual but without code generation. Each run is added to `executed_graphs`."""
    torch_compile = torch.compile

    def wrap_graph(graph, inputs, **options):
        return lambda *args: executed_graphs.append(graph) or graph(*args)

    with patch("torch.compile", lambda **kwargs: torch_compile(**kwargs | {"backend": wrap_graph})):
        model = call_node(TorchCompileModel, model=multi_view.model)
    yield model
    torch.compiler.reset()


@pytest.mark.parametrize("editor", INJECTING_UNET_EDITORS)
def test_edit_matches_eager_mode_and_inversion_stays_compiled(
    multi_view, scene, compiled_model, executed_graphs, editor
):
    job = build_edit_job(multi_view, scene[0][:, ::2, ::2], "a red ball", "a blue cone")
    executed_graphs.clear()
    expected, result = (
        sample_edited_latent(job, model=model, steps=3, editor=editor) for model in (multi_view.model, compiled_model)
    )
    assert executed_graphs
    assert torch.allclose(result, expected, atol=1e-3)


@pytest.mark.parametrize("job_name", ["fill", "novel_views"])
def test_cross_view_attention_matches_eager_mode(multi_view, scene, compiled_model, job_name):
    run_job = JOBS[job_name]
    result = run_job(replace(multi_view, model=compiled_model), scene)
    assert torch.allclose(result, run_job(multi_view, scene), atol=1e-3)
