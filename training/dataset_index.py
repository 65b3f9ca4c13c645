"""Indexing the images of a dataset directory and their sidecar files: masks, captions and camera poses."""

import codecs
import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from comfy.model_management import InterruptProcessingException

from ..imaging.core.progress import check_cancellation
from .cancellation import poll_interrupt_flag

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".gif", ".bmp", ".tga", ".tif", ".tiff")
MASK_STEM_PATTERN = re.compile(r"(?P<image>.+)\.mask(?:\.(?P<tag>[^.%]+))?(?:\.(?P<percent>\d+)%)?")
CAMERAS_FILENAME = "cameras.csv"
MAX_REPORTED_NAMES = 8


class MaskEntry(NamedTuple):
    path: Path | None  # None selects the image's alpha channel
    tag: str = ""
    confidence: float = 1.0


class ImageEntry(NamedTuple):
    image_path: Path
    masks: list[MaskEntry]  # never empty
    caption_path: Path | None


@dataclass
class DirectoryListing:
    """The non-recursive contents of `directory`."""

    directory: Path
    entries: list[ImageEntry] = field(default_factory=list)
    cameras_path: Path | None = None
    subdirectories: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # images, masks, captions and the camera file
    skipped: list[tuple[str, Path]] = field(default_factory=list)  # (reason, path)

    def list_unused_files(self, used_paths: Iterable[Path | None]) -> list[tuple[str, Path]]:
        """Return (reason, path) for each skipped file, and for each of `files` that is not in `used_paths`."""
        unused_paths = sorted(set(self.files).difference(used_paths))
        return self.skipped + [("belongs to no picture, or this task does not use it", path) for path in unused_paths]


def normalize_name(name: str) -> str:
    """Return a key for comparing names regardless of letter case and Unicode normalization form."""
    return unicodedata.normalize("NFC", name).casefold()


def list_directory(directory: Path) -> DirectoryListing:
    """Pair each image `a.jpg` with its caption `a.txt` and its subject masks `a.mask[.tag][.80%].png`."""
    listing, captions, masks, images = DirectoryListing(directory), {}, defaultdict(list), []
    for path in sorted(directory.iterdir(), key=lambda path: (normalize_name(path.name), path.name)):
        check_cancellation()
        stem, suffix = normalize_name(path.stem), path.suffix.lower()
        if path.name.startswith((".", "__MACOSX")):
            listing.skipped.append(("hidden", path))
        elif not (is_file := path.is_file()) and (not path.is_dir() or is_symlink_cycle(path)):
            listing.skipped.append(("a link that is broken or goes round in a circle", path))
        elif not is_file:
            listing.subdirectories.append(path)
        elif suffix not in (*IMAGE_SUFFIXES, ".txt") and stem + suffix != CAMERAS_FILENAME:
            listing.skipped.append((f"not a picture of a known kind ({' '.join(IMAGE_SUFFIXES)})", path))
        else:
            listing.files.append(path)
            if suffix == ".csv":
                listing.cameras_path = path
            elif suffix == ".txt":
                captions[stem] = path
            elif match := MASK_STEM_PATTERN.fullmatch(stem):
                masks[match["image"]].append(MaskEntry(path, match["tag"] or "", int(match["percent"] or 100) / 100))
            else:
                images.append((stem, path))
    listing.entries = [
        ImageEntry(path, masks.get(stem, [MaskEntry(None)]), captions.get(stem)) for stem, path in images
    ]
    return listing


def is_symlink_cycle(directory: Path) -> bool:
    is_link = directory.is_symlink() or directory.is_junction()
    return is_link and any(parent.resolve().is_relative_to(directory.resolve()) for parent in directory.parents)


def walk_directories(directory: Path) -> Iterator[DirectoryListing]:
    """Yield the listings of `directory` and its descendants in pre-order, following symlinks."""
    yield (listing := list_directory(directory))
    for subdirectory in listing.subdirectories:
        yield from walk_directories(subdirectory)


def hash_directory_metadata(directory: Path) -> str:
    """Hash the path, size and modification time of every dataset file under `directory`, without opening any."""
    hasher = hashlib.sha256()
    try:
        with poll_interrupt_flag():
            for path in (path for listing in walk_directories(directory) for path in listing.files):
                check_cancellation()
                hasher.update(repr((path, (stat := path.stat()).st_size, stat.st_mtime_ns)).encode())
    except InterruptProcessingException:
        # ComfyUI does not catch this from `fingerprint_inputs`. It raises a new one before the next node.
        return uuid4().hex
    return hasher.hexdigest()


def hash_file_contents(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_text(path: Path) -> str:
    """Decode `path` as UTF-8, or as UTF-16 if it starts with a UTF-16 byte order mark."""
    data = path.read_bytes()
    message = f"{path.parent.name}/{path.name} is not UTF-8 text. Save it again as UTF-8."
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{message} It has the invalid byte 0x{error.object[error.start]:02X}.") from error
    if "\0" in text:
        raise ValueError(f"{message} It has NUL bytes, as UTF-16 without a byte order mark does.")
    return text


def format_report_lines(verb: str, entries: Iterable[tuple[str, str]]) -> list[str]:
    """Group the (reason, name) `entries` into one line per reason, each starting with `verb`."""
    names_by_reason = defaultdict(list)
    for reason, name in entries:
        names_by_reason[reason].append(name)
    return [
        f"{verb} {len(names)}, {reason}: {', '.join(names[:MAX_REPORTED_NAMES])}"
        f"{', ...' * (len(names) > MAX_REPORTED_NAMES)}"
        for reason, names in names_by_reason.items()
    ]


def format_skipped_files(directory: Path, skipped: Iterable[tuple[str, Path]]) -> list[str]:
    entries = ((reason, path.relative_to(directory).as_posix()) for reason, path in skipped)
    return format_report_lines("Skipped", entries)
