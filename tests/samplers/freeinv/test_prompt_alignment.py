"""Token ids, token alignment and the detection of color-only edits."""

import pytest
import torch

from easel.harness.random_models import FAMILIES
from easel.samplers.freeinv.prompt_alignment import (
    TOKEN_IDS_KEY,
    compute_token_alignment,
    encode_with_token_ids,
    is_color_only_change,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_encoding_with_token_ids_matches_stock_encoding(clips, family):
    clip, text = clips[family], "a (red:1.2) café " + "chair " * 80
    ((prompt, extras),) = encode_with_token_ids(clip, text)
    assert torch.equal(prompt, clip.encode_from_tokens_scheduled(clip.tokenize(text))[0][0])
    assert len(extras[TOKEN_IDS_KEY]) == 154


@pytest.mark.parametrize("family", ["sd15", "sd2"])
@pytest.mark.parametrize(
    ("edited_text", "expected_weights"),
    [
        ("a dog on a bed", [{0: 1}, {1: 1}, {2: 1}, {3: 1}, {4: 1}, {5: 1}, {6: 1}]),
        ("a black cat on a bed", [{0: 1}, {1: 1}, {}, {2: 1}, {3: 1}, {4: 1}, {5: 1}, {6: 1}]),
        ("a polar bear on a bed", [{0: 1}, {1: 1}, {2: 0.5}, {2: 0.5}, {3: 1}, {4: 1}, {5: 1}, {6: 1}]),
        ("a cat", [{0: 1}, {1: 1}, {2: 1}, {6: 1}]),
    ],
)
def test_edited_tokens_align_with_the_source_tokens_they_replace(clips, family, edited_text, expected_weights):
    token_ids = [
        encode_with_token_ids(clips[family], text)[0][1][TOKEN_IDS_KEY] for text in ("a cat on a bed", edited_text)
    ]
    columns = compute_token_alignment(*token_ids).T[: len(expected_weights)].tolist()
    weights = [{index: weight for index, weight in enumerate(column) if weight} for column in columns]
    assert weights == expected_weights


@pytest.mark.parametrize(
    ("source_text", "edited_text", "expected"),
    [
        ("a red car", "An orange car.", True),
        ("a car on grass", "a dark blue car on grass", True),
        ("a red car, a blue van", "a blue car, a red van", True),
        ("a red car", "a blue van", False),
        ("a car", "a car and a red balloon", False),
        ("a red car", "a red van", None),
        ("ein rotes Auto", "ein blaues Auto", None),
    ],
)
def test_color_only_change_is_detected_from_text(source_text, edited_text, expected):
    assert is_color_only_change(source_text, edited_text) is expected
