"""Natural sort order of a scene's images, with source and target keywords in their names taking precedence."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

SOURCE_WORDS = {"input", "source", "original", "reference"}
TARGET_WORDS = {"after", "output", "target", "result", "edited"}
WORD_PATTERN = re.compile(r"\d+|[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])")  # splits `RoomAfter2` into three words


def get_sort_key(path: Path) -> tuple[int, list[str]]:
    """Return (-1 for a source, 1 for a target or else 0, the words of the stem with numbers zero-padded)."""
    matches = WORD_PATTERN.findall(unicodedata.normalize("NFC", path.stem))
    words = [word.zfill(32) if word.isdigit() else word.casefold() for word in matches]
    is_source = any(word in SOURCE_WORDS or "before" in word for word in words)
    return bool(TARGET_WORDS.intersection(words)) - is_source, words


def sort_image_paths(paths: Sequence[Path]) -> list[Path]:
    """Sort `paths` by `get_sort_key`. Raise ValueError if two keys are equal, or a keyword contradicts a number."""
    sorted_paths = sorted(paths, key=get_sort_key)
    for left, right in pairwise(sorted_paths):
        (_, left_words), (_, right_words) = keys = get_sort_key(left), get_sort_key(right)
        is_numbered = all(words and words[0].isdigit() for words in (left_words, right_words))
        if keys[0] == keys[1] or (is_numbered and left_words[0] > right_words[0]):
            raise ValueError(
                f"The order of {left.name} and {right.name} in `{left.parent.name}` is ambiguous. "
                "Name them 1, 2 and so on, with the target image last."
            )
    return sorted_paths


def is_order_alphabetical(sorted_paths: Sequence[Path]) -> bool:
    """Return whether two neighbors are ordered only by spelling, like `photo` and `sketch` but not `a` and `b`."""
    for (role, words), (next_role, next_words) in pairwise(map(get_sort_key, sorted_paths)):
        first_mismatch = next((pair for pair in zip(words, next_words, strict=False) if pair[0] != pair[1]), ())
        if role == next_role and any(len(word) > 1 and word.isalpha() for word in first_mismatch):
            return True
    return False
