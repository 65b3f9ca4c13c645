"""Parsing cameras.csv, whether written manually or exported from a spreadsheet."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from ...samplers.leftrefill.poses import Pose, parse_pose
from ..dataset_index import normalize_name, read_text

FILE_COLUMN_PATTERN = "file|name|image|picture"


def read_cameras(path: Path, image_paths: Sequence[Path]) -> dict[Path, Pose]:
    """Parse rows of `file, azimuth, elevation, distance`. A header with those names allows any column order.

    The delimiter is the one that matches the most `image_paths`. Rows that name no image, such as titles, are skipped.
    """
    paths_by_name = {normalize_name(name): image for image in image_paths for name in (image.stem, image.name)}
    lines = read_text(path).splitlines()
    tables = (
        [
            [normalize_name(cell.strip()) for cell in row]
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
        for delimiter in ",;\t"
    )
    rows = max(tables, key=lambda rows: sum(not paths_by_name.keys().isdisjoint(row) for row in rows))
    poses: dict[Path, Pose] = {}
    header: list[str] = []
    for line_number, row in enumerate(rows, 1):
        location = f"Line {line_number} of {path.parent.name}/{path.name}"
        if any(cell.startswith(Pose._fields) for cell in row) and paths_by_name.keys().isdisjoint(row):
            header, column_indices = row, find_column_indices(row, location)
            continue
        if header:
            if any(row[len(header) :]):
                raise ValueError(
                    f"{location} has more cells than the header's {len(header)}. Use a decimal point, as in `22.5`."
                )
            row = [row[index] if index in range(len(row)) else "" for index in column_indices]
        while row and not row[-1]:
            row.pop()
        if row and (image_path := paths_by_name.get(row[0])):
            if image_path in poses:
                raise ValueError(f"{location} gives {image_path.name} a second pose. Remove one.")
            poses[image_path] = parse_pose(row[1:], location)
        elif len(row) > 2 and not header:
            parse_pose(row[1:], location)  # raises for an unknown header, which may imply another column order
    return poses


def find_column_indices(header: list[str], location: str) -> list[int]:
    """Return the indices in `header` of the file, azimuth, elevation and distance, with -1 for a missing column."""
    pose_indices = [next((i for i, cell in enumerate(header) if cell.startswith(name)), -1) for name in Pose._fields]
    remaining_indices = [i for i in range(len(header)) if i not in pose_indices]
    file_index = min(remaining_indices, key=lambda i: not re.search(FILE_COLUMN_PATTERN, header[i]), default=-1)
    if file_index < 0 or (-1 in pose_indices and any(header[i] for i in remaining_indices if i != file_index)):
        raise ValueError(
            f"{location} has unknown columns: `{', '.join(header)}`. Name them `file, azimuth, elevation, distance`."
        )
    return [file_index, *pose_indices]
