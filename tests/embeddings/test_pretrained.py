"""Downloading and caching the pretrained LeftRefill tokens, against a loopback HTTP server."""

import hashlib
import http.server
import io
import os
import re
import socket
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from easel.embeddings import pretrained
from easel.embeddings.files import LEFTREFILL_CHECKPOINT_KEY
from easel.harness.calls import call_node
from easel.nodes.fill.prompt import LeftRefillPrompt

PUBLISHED_TOKENS = pretrained.LEFTREFILL_TOKENS
TOKEN_EMBEDDINGS = torch.linspace(-0.01, 0.01, 50 * 1024).view(50, 1024)


class CheckpointRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *args):
        pass


def redirect_download(monkeypatch, port, **overrides):
    url = f"http://127.0.0.1:{port}/ckpts/{PUBLISHED_TOKENS.original_filename}"
    monkeypatch.setattr(pretrained, "LEFTREFILL_TOKENS", replace(pretrained.LEFTREFILL_TOKENS, url=url, **overrides))
    return url


@pytest.fixture
def repository(monkeypatch):
    """A loopback server that replaces the LeftRefill repository, and serves a checkpoint in its format."""
    buffer = io.BytesIO()
    torch.save({"state_dict": {LEFTREFILL_CHECKPOINT_KEY: TOKEN_EMBEDDINGS}}, buffer)
    with http.server.HTTPServer(("127.0.0.1", 0), CheckpointRequestHandler) as server:
        server.content, server.status, server.request_count = buffer.getvalue(), 200, 0
        redirect_download(
            monkeypatch,
            server.server_port,
            size_bytes=len(server.content),
            sha256=hashlib.sha256(server.content).hexdigest(),
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def list_new_files(directory):
    return [path.name for path in directory.iterdir() if not path.name.startswith("miniature-")]


def test_default_tokens_are_downloaded_once_and_cached_as_safetensors(clips, embeddings, repository):
    first, second = (call_node(LeftRefillPrompt, clip=clips["sd2"])[0][0][0] for _ in range(2))
    assert repository.request_count == 1
    assert torch.equal(first, second)
    assert list_new_files(embeddings) == [PUBLISHED_TOKENS.cached_filename]
    assert torch.equal(
        safetensors.torch.load_file(embeddings / PUBLISHED_TOKENS.cached_filename)["clip_h"], TOKEN_EMBEDDINGS
    )


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda data: data[:-1], lambda data: data + b"x", lambda data: data[:999] + b"xx" + data[1001:]],
    ids=["truncated", "extended", "modified"],
)
def test_download_with_a_checksum_mismatch_is_not_cached(clips, embeddings, repository, corrupt_content):
    repository.content = corrupt_content(repository.content)
    with pytest.raises(ValueError, match="sha256"):
        call_node(LeftRefillPrompt, clip=clips["sd2"])
    assert list_new_files(embeddings) == []


def test_http_404_error_includes_manual_download_instructions(clips, embeddings, repository):
    repository.status, repository.content = 404, b""
    with pytest.raises(ConnectionError, match="404.*Save http"):
        call_node(LeftRefillPrompt, clip=clips["sd2"])


def test_manual_download_instructions_work_offline(clips, embeddings, repository, monkeypatch):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        url = redirect_download(monkeypatch, non_listening_socket.getsockname()[1])
        with pytest.raises(ConnectionError, match=re.escape(f"Save {url} into {embeddings}")):
            call_node(LeftRefillPrompt, clip=clips["sd2"])
        (embeddings / "epoch=7-step=6039.ckpt").write_bytes(repository.content)
        positive, negative = call_node(LeftRefillPrompt, clip=clips["sd2"])
    assert not torch.equal(positive[0][0], negative[0][0])


def test_family_mismatch_is_rejected_before_downloading(clips, embeddings, repository):
    with pytest.raises(ValueError, match="are for SD2, but the CLIP is from SD1.5.*`none`"):
        call_node(LeftRefillPrompt, clip=clips["sd15"])
    assert repository.request_count == 0


@pytest.mark.skipif("LEFTREFILL_CHECKPOINT" not in os.environ, reason="set LEFTREFILL_CHECKPOINT to the authors' file")
def test_published_checkpoint_matches_its_checksum_and_encodes(clips, embeddings, repository, monkeypatch):
    repository.content = Path(os.environ["LEFTREFILL_CHECKPOINT"]).read_bytes()
    redirect_download(
        monkeypatch, repository.server_port, size_bytes=PUBLISHED_TOKENS.size_bytes, sha256=PUBLISHED_TOKENS.sha256
    )
    positive, _ = call_node(LeftRefillPrompt, clip=clips["sd2"])
    assert safetensors.torch.load_file(embeddings / PUBLISHED_TOKENS.cached_filename)["clip_h"].shape == (50, 1024)
    assert positive[0][0].shape == (1, 77, 1024)
