"""The video templates preserve bit depth and color tags, on a ComfyUI server."""

from typing import NamedTuple

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc

from easel.harness.workflow_overrides import load_reduced_graph
from easel.harness.workflows import MINIMUM_HOST_VERSIONS, TEMPLATE_NAMES, is_fully_supported, set_inputs
from easel.nodes.samples import SAMPLES_DIRECTORY

EACH_VIDEO_TEMPLATE = pytest.mark.parametrize("name", [name for name in TEMPLATE_NAMES if name.endswith("clip")])
FRAME_COUNT = 3
BT709_MATRIX, BT2020_MATRIX = 1, 9  # ITU-T H.273 matrix coefficients


class VideoFormat(NamedTuple):
    pix_fmt: str
    color_primaries: int
    color_trc: int
    colorspace: int


SRGB = VideoFormat("yuv420p", ColorPrimaries.BT709, ColorTrc.IEC61966_2_1, BT709_MATRIX)
HLG = VideoFormat("yuv420p10le", ColorPrimaries.BT2020, ColorTrc.ARIB_STD_B67, BT2020_MATRIX)
PQ = HLG._replace(color_trc=ColorTrc.SMPTE2084)


def write_video(path, video_format):
    """Encode the sample video's first frames in `video_format`. Code values are reinterpreted, not converted."""
    with av.open(SAMPLES_DIRECTORY / "easel-logo.mp4") as source, av.open(path, "w") as output:
        frames = list(source.decode(video=0))[:FRAME_COUNT]
        stream = output.add_stream("libx264", rate=12, width=frames[0].width, height=frames[0].height)
        for attribute, value in video_format._asdict().items():
            setattr(stream.codec_context, attribute, value)
        for frame in frames:
            untagged = av.VideoFrame.from_ndarray(frame.to_ndarray(format="yuv420p"), format="yuv420p")
            output.mux(stream.encode(untagged))
        output.mux(stream.encode())


def read_format(path):
    with av.open(path) as container:
        return VideoFormat(*(getattr(container.streams.video[0].codec_context, key) for key in VideoFormat._fields))


def read_luma(path):
    """Return the first frame's Y plane, in [0, 1]."""
    with av.open(path) as container:
        frame = next(container.decode(video=0))
        bit_depth, plane = frame.format.components[0].bits, frame.planes[0]
        rows = np.frombuffer(plane, np.uint8 if bit_depth == 8 else np.uint16).reshape(frame.height, -1)
        return rows[:, : frame.width] / 2**bit_depth


def run_template(server, name, video_format):
    """Return the paths of the input video and the output video."""
    source = server.base_directory / "input" / f"{video_format.pix_fmt}-{int(video_format.color_trc)}.mp4"
    write_video(source, video_format)
    assert read_format(source) == video_format
    graph = load_reduced_graph(server, name, side_length=64, steps=2)
    set_inputs(graph, "Clip", file=source.name)
    (output_path,) = server.run(graph)
    return source, output_path


@EACH_VIDEO_TEMPLATE
@pytest.mark.parametrize("video_format", [SRGB, HLG], ids=["8-bit", "10-bit"])
def test_video_template_preserves_bit_depth(server, name, video_format):
    _, output_path = run_template(server, name, video_format)
    assert read_format(output_path).pix_fmt == video_format.pix_fmt


@EACH_VIDEO_TEMPLATE
@pytest.mark.parametrize("video_format", [SRGB, HLG, PQ], ids=["sRGB", "HLG", "PQ"])
def test_video_template_preserves_color_tags_and_luma(server, name, video_format):
    if not is_fully_supported(name):
        pytest.skip(f"{name} needs ComfyUI {MINIMUM_HOST_VERSIONS[name]} to preserve color tags")
    source, output_path = run_template(server, name, video_format)
    assert read_format(output_path) == video_format
    assert np.median(np.abs(read_luma(output_path) - read_luma(source))) < 0.01
