"""Every imaging node reports progress, stops when it is cancelled, and leaves its inputs unmodified."""

import comfy.model_management
import comfy.utils
import pytest
import torch

from easel.harness.calls import call_node
from easel.harness.images import load_stereo_motorcycle
from easel.imaging.core.progress import report_progress_to, track_progress
from easel.nodes.edit.editing import CompareReconstruction, PasteEdit
from easel.nodes.edit.masks import MaskOrAlpha
from easel.nodes.fill.aligned import AlignedFill
from easel.nodes.fill.canvas import CropRight, StitchCanvas, StitchHint
from easel.nodes.fill.video import ClipFill
from easel.nodes.scene import MeasureExpansion, PlaceSubject, RestoreSubject
from easel.nodes.shadow_transfer import PlaceOnPhoto, RestorePhoto
from easel.nodes.tiles import MergeTiles, SplitTiles

IMAGES, MASKS, REFERENCES = (torch.cat([tensor[:, ::4, ::4]] * 3) for tensor in load_stereo_motorcycle())
FILL = {"target": IMAGES, "mask": MASKS, "reference": REFERENCES[:1]}
SUBJECT = {"image": IMAGES, "subject_mask": MASKS}
NODES = [
    *(AlignedFill, ClipFill, StitchCanvas, StitchHint, CropRight, PasteEdit, CompareReconstruction, MaskOrAlpha),
    *(PlaceSubject, RestoreSubject, MeasureExpansion, PlaceOnPhoto, RestorePhoto, SplitTiles, MergeTiles),
]


@pytest.fixture(scope="module")
def inputs():
    canvas, _, layout, *_ = call_node(StitchCanvas, **FILL, panel_size=64)
    scene, _, placement = call_node(PlaceSubject, **SUBJECT, width=64, height=64)
    crop, _, staging = call_node(PlaceOnPhoto, **SUBJECT, background=REFERENCES, panel_size=128)
    tiles, _, tiling, _ = call_node(SplitTiles, image=IMAGES, panel_size=128)
    return {
        AlignedFill: FILL,
        ClipFill: {"frames": IMAGES, "mask": MASKS},
        StitchCanvas: FILL,
        StitchHint: {"hint": IMAGES, "layout": layout},
        CropRight: {"canvas": canvas, "layout": layout},
        PasteEdit: {"original": IMAGES, "result": IMAGES},
        CompareReconstruction: {"original": IMAGES, "result": IMAGES},
        MaskOrAlpha: {"image": IMAGES, "mask": MASKS, "read_as": "alpha"},
        PlaceSubject: SUBJECT,
        RestoreSubject: {"image": scene, "placement": placement},
        MeasureExpansion: {"subject_mask": MASKS, "result_mask": MASKS},
        PlaceOnPhoto: SUBJECT | {"background": REFERENCES},
        RestorePhoto: {"image": crop, "staging": staging},
        SplitTiles: {"image": IMAGES},
        MergeTiles: {"tiles": tiles, "tiling": [tiling]},
    }


@pytest.mark.parametrize("node", NODES)
def test_node_stops_when_cancelled_midway(node, inputs, monkeypatch):
    values = []

    def cancel_after_first_step(bar, value):
        values.append(value)
        comfy.model_management.interrupt_current_processing(value > 0)

    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", cancel_after_first_step)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        call_node(node, **inputs[node])
    assert 0 < values[-1] < 500


@pytest.mark.parametrize("node", NODES)
def test_node_does_not_modify_its_inputs(node, inputs):
    tensors = [IMAGES, MASKS, REFERENCES, *(value for value in inputs[node].values() if torch.is_tensor(value))]
    tensors += inputs[node].get("tiles", [])
    expected = [tensor.clone() for tensor in tensors]
    call_node(node, **inputs[node])
    assert list(map(torch.equal, tensors, expected)) == [True] * len(tensors)


def test_nested_loops_subdivide_the_enclosing_step():
    fractions = []
    with report_progress_to(fractions.append):
        for _ in track_progress(range(2), 0.8):
            list(track_progress(range(2)))
    assert fractions == pytest.approx([0, 0.2, 0.4, 0.4, 0.6, 0.8, 0.8, 1])


def test_clip_fill_reference_limit_does_not_suggest_paired():
    with pytest.raises(ValueError, match=r"limit of 8\. Keep the closest\.$"):
        call_node(ClipFill, frames=IMAGES, mask=MASKS, reference=REFERENCES.repeat(3, 1, 1, 1))
