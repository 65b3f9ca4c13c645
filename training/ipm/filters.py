"""The dataset filters of IPM's supplement, with a word list in place of its language model."""

import re
from dataclasses import dataclass

import torch

from ...imaging.core.progress import track_progress
from ..dataset_index import format_report_lines
from ..fingerprint import hash_values
from ..images import ImageDataset, TrainingImage

BACKGROUND_WORDS = (
    "background backdrop sky cloud road street sidewalk floor ground wall ceiling grass field lawn water sea ocean "
    "lake river beach sand snow mountain hill forest landscape room"
)
GENERIC_WORDS = (
    "close up closeup image photo picture view scene scenery object thing stuff light shadow color colour pattern"
)
NON_SUBJECT_WORDS = frozenset(f"{BACKGROUND_WORDS} {GENERIC_WORDS} a an the".split())
MAX_AREA_FRACTION = 0.9
MAX_UNIFORM_BACKGROUND_FRACTION = 0.8


@dataclass(frozen=True)
class FilterResult:
    retained: dict[str, TrainingImage]  # keyed by content digest
    report: str


def is_non_subject_tag(tag: str) -> bool:
    """Return whether every word of `tag` is in `NON_SUBJECT_WORDS`: true for `close-up`, false for `water bottle`."""
    words = re.findall(r"[^\W_]+", tag.casefold())
    return bool(words) and all(NON_SUBJECT_WORDS & {word, word.removesuffix("s")} for word in words)


def has_erased_background(pixels: torch.Tensor, alpha: torch.Tensor | None) -> bool:
    """Return whether most transparent `pixels` have one color. A background remover may leave a border of others."""
    transparent = pixels[:0, 0] if alpha is None else pixels[alpha == 0]
    return len(transparent) > 0 and bool(
        (transparent == transparent.median(0).values).all(1).float().mean() > MAX_UNIFORM_BACKGROUND_FRACTION
    )


def filter_subjects(dataset: ImageDataset, min_area: float, min_confidence: float, resolution: int) -> FilterResult:
    """Drop the subjects that are unsuitable for training. `min_area` is a fraction of the image.

    Every file is decoded here, so that an unreadable one raises before any long computation.
    """
    retained, dropped = {}, []
    for image in track_progress(dataset.subjects):
        pixels, mask = image.load_pixels(resolution)
        area = 0.0 if mask is None else float((mask > 0.5).float().mean())
        digest = hash_values(pixels[::4, ::4], None if mask is None else mask[::4, ::4], image.caption)
        drop_conditions = {
            "no mask or alpha": mask is None,
            "no caption": not image.caption.strip(),
            "tagged as background or too vaguely": is_non_subject_tag(image.tag),
            f"confidence under {min_confidence:g}": image.confidence < min_confidence,
            f"subject under {min_area:.0%} of the picture": area < min_area or not area,
            f"subject over {MAX_AREA_FRACTION:.0%} of the picture (is the mask inverted?)": area > MAX_AREA_FRACTION,
            "nothing under the transparent part to learn a scene from": (
                image.mask is None and has_erased_background(pixels, mask)
            ),
            "a duplicate": digest in retained,
        }
        if reason := next((reason for reason, applies in drop_conditions.items() if applies), None):
            dropped.append((reason, image.name))
        else:
            retained[digest] = image
    summary = f"Kept {len(retained)} of {len(dataset.subjects)} subjects."
    report = "\n".join([summary, *format_report_lines("Dropped", dropped), *dataset.skipped_lines])
    if not retained:
        raise ValueError(f"{report}\nFix those images, or lower `min_area` or `min_confidence`.")
    return FilterResult(retained, report)
