"""Token files: Easel's versioned safetensors, and the LeftRefill authors' checkpoint."""

from pathlib import Path

import torch

from ..storage import FileFormat, TensorDict

TOKEN_FORMAT = FileFormat("token", "easel_tokens_version", 1)
LEFTREFILL_CHECKPOINT_KEY = "cond_stage_model.special_embeddings.weight"
# Other tools save a textual inversion under this key, without naming its text encoder.
ANY_ENCODER_KEY = "emb_params"
VIEWS_SUFFIX = ".views"

TokenEmbeddings = dict[str, torch.Tensor]
"""Input embeddings by encoder: `clip_h` is [tokens, dim], and the optional `clip_h.views` is [views, tokens, dim]."""


def save_tokens(tokens: TokenEmbeddings, path: Path) -> None:
    """Write `tokens` atomically. The keys follow ComfyUI's, so the file also loads as a stock `embedding:`."""
    TOKEN_FORMAT.write(path, tokens)


def read_token_file(path: Path) -> tuple[TensorDict, dict[str, str]]:
    """Return the tensors and metadata of a safetensors file or a PyTorch Lightning checkpoint."""
    remedy_message = f"Replace {path} with a fresh copy, as safetensors if you can, or train the tokens again."
    if path.suffix.lower() in (".safetensors", ".sft"):
        return TOKEN_FORMAT.read(path, remedy_message)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt pickle can raise any exception type
        raise ValueError(
            f"{path.name} cannot be read: it is corrupt, or contains objects other than tensors. {remedy_message}"
        ) from error
    state_dict = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    return state_dict if isinstance(state_dict, dict) else {}, {}


def load_tokens(path: Path) -> TokenEmbeddings:
    return extract_tokens(read_token_file(path)[0], path)


def extract_tokens(tensors: TensorDict, path: Path) -> TokenEmbeddings:
    """Return the validated float32 token embeddings in `tensors`. `path` names the file in error messages."""
    tokens = {
        ANY_ENCODER_KEY if key == LEFTREFILL_CHECKPOINT_KEY else key: value.float()
        for key, value in tensors.items()
        if isinstance(value, torch.Tensor)
        and (key in (LEFTREFILL_CHECKPOINT_KEY, ANY_ENCODER_KEY) or str(key).startswith("clip_"))
    }
    if not tokens or any(
        embeddings.ndim != 2 + key.endswith(VIEWS_SUFFIX) or not embeddings.numel()
        for key, embeddings in tokens.items()
    ):
        raise ValueError(
            f"{path.name} contains no prompt tokens. Choose a LeftRefill token file, or `none` to use text alone."
        )
    if not all(embeddings.isfinite().all() for embeddings in tokens.values()):
        raise ValueError(f"{path.name} contains NaN or infinite values. Train or download the tokens again.")
    return tokens
