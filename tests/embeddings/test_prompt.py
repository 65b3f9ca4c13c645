"""Loading token files and encoding them with LeftRefill Prompt."""

from pathlib import Path

import nodes as stock
import pytest
import safetensors.torch
import torch

from easel.embeddings.encoding import VIEW_PROMPTS_KEY
from easel.embeddings.files import LEFTREFILL_CHECKPOINT_KEY, TOKEN_FORMAT, load_tokens, save_tokens
from easel.harness.calls import call_node
from easel.nodes.fill.prompt import LeftRefillPrompt

ENCODERS = {"sd15": ["clip_l"], "sd2": ["clip_h"], "sdxl": ["clip_l", "clip_g"]}


def get_word_embeddings(clip, encoder, text):
    """Return the input embeddings of `text`. Used as learned tokens, they must encode identically to `text`."""
    model = getattr(clip.cond_stage_model, encoder)
    token_ids = [token for chunk in clip.tokenize(text)[encoder[-1]] for token, _ in chunk if 0 < token < 49406]
    return model.transformer.get_input_embeddings().weight[token_ids].detach().float()


def encode_with_stock_node(clip, text):
    return call_node(stock.CLIPTextEncode, clip=clip, text=text)[0][0]


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize(
    ("words", "text"),
    [("red green blue " * 16, ""), ("red green " * 25, "a (cat:1.3) " + "on a mat " * 12), ("one two " * 45, "café")],
    ids=["tokens alone", "with long weighted text", "more tokens than one chunk"],
)
def test_word_embeddings_as_tokens_encode_like_the_words(clips, embeddings, family, words, text):
    clip = clips[family]
    save_tokens(
        {encoder: get_word_embeddings(clip, encoder, words) for encoder in ENCODERS[family]},
        embeddings / "words.safetensors",
    )
    positive, negative = call_node(LeftRefillPrompt, clip=clip, tokens="words.safetensors", text=text)
    assert torch.allclose(positive[0][0], encode_with_stock_node(clip, words + text), atol=1e-5)
    assert torch.equal(negative[0][0], encode_with_stock_node(clip, ""))


def test_view_tokens_follow_the_task_tokens(clips, embeddings):
    clip, views = clips["sd2"], ["one two", "three four", "five six"]
    view_embeddings = torch.stack([get_word_embeddings(clip, "clip_h", words) for words in views])
    save_tokens(
        {"clip_h": get_word_embeddings(clip, "clip_h", "red green"), "clip_h.views": view_embeddings},
        embeddings / "views.safetensors",
    )
    positive, _ = call_node(LeftRefillPrompt, clip=clip, tokens="views.safetensors", text="cat")
    expected = torch.cat([encode_with_stock_node(clip, f"red green {words} cat") for words in views])
    assert torch.allclose(positive[0][1][VIEW_PROMPTS_KEY], expected, atol=1e-5)


def test_tokens_none_encodes_only_the_text(clips):
    positive, _ = call_node(LeftRefillPrompt, clip=clips["sdxl"], tokens="none", text="a cat")
    assert torch.equal(positive[0][0], encode_with_stock_node(clips["sdxl"], "a cat"))


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        (
            "epoch=7-step=1.ckpt",
            lambda tensor, path: torch.save({"epoch": 7, "state_dict": {LEFTREFILL_CHECKPOINT_KEY: tensor}}, path),
        ),
        (
            "Jetons d'été.SAFETENSORS",
            lambda tensor, path: safetensors.torch.save_file({"emb_params": tensor.half()}, path),
        ),
        ("sub directory/easel.safetensors", lambda tensor, path: save_tokens({"clip_h": tensor}, path)),
    ],
)
def test_every_format_gives_the_same_prompt(clips, embeddings, name, write_file):
    write_file(get_word_embeddings(clips["sd2"], "clip_h", "red green"), embeddings / name)
    positive, _ = call_node(LeftRefillPrompt, clip=clips["sd2"], tokens=name)
    assert torch.allclose(positive[0][0], encode_with_stock_node(clips["sd2"], "red green"), atol=1e-5)


@pytest.mark.parametrize(("family", "family_name"), [("sd15", "SD1.5"), ("sdxl", "SDXL")])
def test_family_mismatch_error_names_both_families(clips, embeddings, family, family_name):
    save_tokens({"clip_h": torch.rand(50, 1024)}, embeddings / "sd2.safetensors")
    with pytest.raises(ValueError, match=f"are for SD2, but the CLIP is from {family_name}"):
        call_node(LeftRefillPrompt, clip=clips[family], tokens="sd2.safetensors")


def test_tokens_for_only_one_of_two_encoders_are_rejected(clips, embeddings):
    save_tokens({"clip_l": torch.rand(5, 768)}, embeddings / "sd15.safetensors")
    with pytest.raises(ValueError, match="are for SD1.5, but the CLIP is from SDXL"):
        call_node(LeftRefillPrompt, clip=clips["sdxl"], tokens="sd15.safetensors")


class PickledTouchCall:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_a_checkpoint_does_not_execute_pickled_calls(clips, embeddings):
    torch.save(
        {"state_dict": {LEFTREFILL_CHECKPOINT_KEY: PickledTouchCall(embeddings / "marker")}}, embeddings / "call.ckpt"
    )
    with pytest.raises(ValueError, match="objects other than tensors"):
        call_node(LeftRefillPrompt, clip=clips["sd2"], tokens="call.ckpt")
    assert not (embeddings / "marker").exists()


VALID_FILE_CONTENT = safetensors.torch.save({"clip_h": torch.ones(2, 1024)})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("truncated.safetensors", VALID_FILE_CONTENT[:-100], "cannot be read"),
        ("empty.ckpt", b"", "cannot be read"),
        ("page.ckpt", b"<!DOCTYPE html><html></html>", "cannot be read"),
        ("lora.safetensors", safetensors.torch.save({"lora_up.weight": torch.ones(2, 2)}), "contains no prompt tokens"),
        ("nan.safetensors", safetensors.torch.save({"clip_h": torch.full((2, 1024), torch.nan)}), "NaN"),
        (
            "newer.safetensors",
            safetensors.torch.save({"clip_h": torch.ones(2, 1024)}, {TOKEN_FORMAT.version_key: "2"}),
            "Update Easel",
        ),
        (
            "inconsistent.safetensors",
            safetensors.torch.save({"clip_h": torch.ones(2, 1024), "clip_h.views": torch.ones(2, 2, 8)}),
            "disagree",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_file_and_the_cause(clips, embeddings, name, content, message):
    (embeddings / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        call_node(LeftRefillPrompt, clip=clips["sd2"], tokens=name)


def test_overwriting_a_file_changes_the_input_fingerprint(embeddings):
    save_tokens({"clip_h": torch.ones(2, 1024)}, embeddings / "tokens.safetensors")
    original_fingerprint = LeftRefillPrompt.fingerprint_inputs(tokens="tokens.safetensors", text="")
    save_tokens({"clip_h": torch.zeros(2, 1024)}, embeddings / "tokens.safetensors")
    assert LeftRefillPrompt.fingerprint_inputs(tokens="tokens.safetensors", text="") != original_fingerprint


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize("content", [b"", b"hello", b"<html>Not found</html>", b"\x80\x02q", b"PK\x03\x04"])
def test_corrupt_file_error_names_the_file_and_the_remedy(tmp_path, suffix, content):
    (path := tmp_path / f"tokens{suffix}").write_bytes(content)
    with pytest.raises(ValueError, match=f"tokens{suffix} cannot be read.*Replace .* with a fresh copy"):
        load_tokens(path)
