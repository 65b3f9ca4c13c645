"""Prepending learned token embeddings to a text prompt."""

import torch
from comfy.sd import CLIP

from ..families.conditioning import Conditioning
from ..families.family import describe_context_dim
from .files import ANY_ENCODER_KEY, VIEWS_SUFFIX, TokenEmbeddings

# Conditioning key of the per-view prompts [views, length, context_dim], from which the sampler selects.
VIEW_PROMPTS_KEY = "easel_view_prompts"
PLACEHOLDER_WORD = "a"


def get_embedding_dims(clip: CLIP) -> dict[str, int]:
    """Return the input embedding dimension of each text encoder of `clip`, keyed as in token files."""
    return {
        name: encoder.transformer.get_input_embeddings().embedding_dim
        for name, encoder in clip.cond_stage_model.named_children()
        if hasattr(encoder, "transformer")
    }


def check_embedding_dims(clip: CLIP, token_dims: dict[str, int], filename: str) -> None:
    """Raise ValueError if `token_dims` do not match `clip`. ComfyUI would drop such tokens with only a log message."""
    encoder_dims = get_embedding_dims(clip)
    if encoder_dims != {encoder: token_dims.get(encoder, token_dims.get(ANY_ENCODER_KEY)) for encoder in encoder_dims}:
        # T5, if present, sets the context dimension; otherwise the CLIP encoders' outputs are concatenated.
        clip_context_dim = max(encoder_dims.values()) if "t5xxl" in encoder_dims else sum(encoder_dims.values())
        raise ValueError(
            f"The tokens `{filename}` are for {describe_context_dim(sum(token_dims.values()))}, "
            f"but the CLIP is from {describe_context_dim(clip_context_dim)}. "
            "Load a checkpoint of the tokens' family, or set `tokens` to `none` and describe the image in `text`."
        )


def build_view_embeddings(clip: CLIP, tokens: TokenEmbeddings, filename: str) -> list[TokenEmbeddings]:
    """Return the task tokens followed by the view tokens, for each view. Without view tokens there is one entry."""
    check_embedding_dims(
        clip, {key: tensor.shape[-1] for key, tensor in tokens.items() if not key.endswith(VIEWS_SUFFIX)}, filename
    )
    task_tokens = {
        encoder: tokens[encoder if encoder in tokens else ANY_ENCODER_KEY] for encoder in get_embedding_dims(clip)
    }
    view_tokens = {
        encoder: tokens.get(encoder + VIEWS_SUFFIX, torch.zeros(1, 0, tensor.shape[1]))
        for encoder, tensor in task_tokens.items()
    }
    # (task token count, view count, view token count, difference in embedding dimension) of each encoder
    shapes = {
        (len(task_tokens[encoder]), *tensor.shape[:2], tensor.shape[2] - task_tokens[encoder].shape[1])
        for encoder, tensor in view_tokens.items()
    }
    if len(shapes) > 1 or shapes.pop()[-1] != 0:
        raise ValueError(
            f"The tensors in `{filename}` disagree on the token count or embedding dimension. Train or copy it again."
        )
    return [
        {encoder: torch.cat([task_tokens[encoder], tensor]) for encoder, tensor in zip(task_tokens, view, strict=True)}
        for view in zip(*view_tokens.values(), strict=True)
    ]


def encode_prompt(clip: CLIP, tokens: TokenEmbeddings, text: str, filename: str) -> Conditioning:
    """Encode `tokens` followed by `text`. With several views, store every view's prompt under `VIEW_PROMPTS_KEY`."""
    prompts = [encode_embeddings(clip, view, text) for view in build_view_embeddings(clip, tokens, filename)]
    if len(prompts) > 1:
        for entries in zip(*prompts, strict=True):
            entries[0][1][VIEW_PROMPTS_KEY] = torch.cat([prompt for prompt, _ in entries])
    return prompts[0]


def encode_embeddings(clip: CLIP, embeddings: TokenEmbeddings, text: str) -> Conditioning:
    """Encode `embeddings`, [tokens, embedding_dim] per encoder, followed by `text`."""
    # Placeholder words reserve the slots, so ComfyUI's tokenizer handles weights, padding and chunking as usual.
    token_count = len(next(iter(embeddings.values())))
    chunks_by_encoder = clip.tokenize(f"{PLACEHOLDER_WORD} " * token_count + text)
    for key, chunks in chunks_by_encoder.items():
        slots = [(chunk, index) for chunk in chunks for index in range(1, len(chunk) - 1)]
        for (chunk, index), embedding in zip(slots, embeddings[f"clip_{key}"], strict=False):
            chunk[index] = (embedding, 1.0)
    return clip.encode_from_tokens_scheduled(chunks_by_encoder)
