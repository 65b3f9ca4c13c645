"""Pose encoding, pose parsing, and the selection of the known views that condition a new one."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from easel.samplers.leftrefill.poses import Pose, format_poses, generate_orbit, parse_poses, select_view_chain

POSES = st.builds(Pose, st.integers(-720, 720), st.integers(-90, 90), st.integers(0, 9))


def test_relative_pose_matches_authors_encoding():
    assert Pose(120, 40, 3).encode_relative_pose(Pose(30, 10, 2.5)) == pytest.approx((-math.pi / 6, 1, 0, 0.5))


@given(POSES, POSES, POSES)
def test_relative_pose_is_shift_invariant(first, second, shift):
    shifted = [Pose(*map(sum, zip(pose, shift, strict=True))) for pose in (first, second)]
    assert shifted[0].encode_relative_pose(shifted[1]) == pytest.approx(first.encode_relative_pose(second))


@given(POSES, POSES)
def test_angular_distance_is_symmetric_and_periodic(first, second):
    assert first.compute_angular_distance(second._replace(azimuth=second.azimuth + 360)) == pytest.approx(
        second.compute_angular_distance(first)
    )


@given(st.lists(POSES, min_size=1, max_size=5))
def test_format_and_parse_round_trip(poses):
    assert parse_poses(format_poses(poses), "poses") == poses


def test_whitespace_and_degree_signs_are_ignored():
    assert parse_poses("\r\n 90°  10\r\n\r\n-45,\r\n", "poses") == [Pose(90, 10), Pose(-45)]


@pytest.mark.parametrize(
    ("line", "pose"),
    [
        ("30, 10", (30, 10)),
        ("30,-10", (30, -10)),
        ("30,10,2", (30, 10, 2)),
        ("22.5,10", (22.5, 10)),
        ("22,5; 10; 1,5", (22.5, 10, 1.5)),
        ("\N{MINUS SIGN}30°", (-30,)),
    ],
)
def test_unambiguous_commas_are_parsed(line, pose):
    assert parse_poses(line, "poses") == [Pose(*pose)]


@pytest.mark.parametrize("line", ["22,5", "22,5°", "22,5 10,5", "22,5, 10,5", "0, 22,5"])
def test_ambiguous_comma_raises(line):
    with pytest.raises(ValueError, match="Line 1 of `poses` has `22,5`. Write `22.5` for one number, or `22, 5` for"):
        parse_poses(line, "poses")


@pytest.mark.parametrize("text", ["0\nleft", "0\n1, 2, 3, 4", "0\nnan"])
def test_invalid_line_raises_with_line_number(text):
    with pytest.raises(ValueError, match="Line 2 of `poses` is not a pose.*azimuth, elevation, distance"):
        parse_poses(text, "poses")


@pytest.mark.parametrize("line_count", [0, 721])
def test_pose_count_out_of_range_raises(line_count):
    with pytest.raises(ValueError, match=f"has {line_count} poses"):
        parse_poses("0\n" * line_count, "poses")


def test_full_orbit_has_no_duplicate_pose():
    assert [pose.azimuth for pose in generate_orbit(4, 360, 0, 0)] == [90, 180, 270, 360]


@given(POSES, st.lists(POSES, min_size=1, max_size=8), st.integers(1, 4), st.integers(1, 5))
def test_chain_ends_at_nearest_view_and_includes_reference(target, known_poses, reference_count, max_length):
    chain = select_view_chain(target, known_poses, reference_count, max_length)
    assert len(set(chain)) == min(max_length, len(known_poses))
    assert target.compute_angular_distance(known_poses[chain[-1]]) == pytest.approx(
        min(map(target.compute_angular_distance, known_poses))
    )
    assert len(chain) == 1 or min(chain) < reference_count
