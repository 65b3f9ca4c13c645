"""LeftRefill Prompt: encodes learned tokens and text."""

from pathlib import Path

import folder_paths
from comfy.sd import CLIP
from comfy_api.latest import io
from node_helpers import conditioning_set_values

from ...embeddings import pretrained
from ...embeddings.encoding import check_embedding_dims, encode_prompt
from ...embeddings.poses import load_fill_tokens
from ...families.conditioning import Conditioning, encode_text_with_source
from ..model_files import compute_model_digest, get_model_path
from ..schema import build_schema

AUTHORS_TOKENS = "LeftRefill (SD2 inpainting)"
NO_TOKENS = "none"


class LeftRefillPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Fill/LeftRefill Prompt",
            "Tells the model to fill the right half from the left, with learned tokens, text or both.",
            inputs=[
                io.Clip.Input("clip", tooltip="The checkpoint's text encoder."),
                io.Combo.Input(
                    "tokens",
                    [AUTHORS_TOKENS, NO_TOKENS, *folder_paths.get_filename_list("embeddings")],
                    tooltip="The first entry is the authors' file, downloaded once (0.7 MB). Choose `none` for a model "
                    "family that has no tokens. The rest are the files in models/embeddings.",
                ),
                io.String.Input(
                    "text",
                    default="",
                    multiline=True,
                    tooltip="Follows the tokens; the authors leave it empty. With no tokens, describe both halves.",
                ),
            ],
            outputs=[io.Conditioning.Output(display_name="positive"), io.Conditioning.Output(display_name="negative")],
        )

    @classmethod
    def fingerprint_inputs(cls, tokens: str | None = None, **_: object) -> str | None:
        return compute_model_digest("embeddings", tokens)

    @classmethod
    def execute(cls, clip: CLIP, tokens: str, text: str) -> io.NodeOutput:
        return io.NodeOutput(encode_positive(clip, tokens, text), encode_text_with_source(clip, ""))


def encode_positive(clip: CLIP, tokens: str, text: str) -> Conditioning:
    if tokens == NO_TOKENS:
        return encode_text_with_source(clip, text)
    if tokens == AUTHORS_TOKENS:
        pretrained_tokens = pretrained.LEFTREFILL_TOKENS
        check_embedding_dims(clip, {pretrained_tokens.encoder_name: pretrained_tokens.embedding_dim}, tokens)
        path = pretrained.fetch_pretrained_tokens(
            pretrained_tokens, [Path(directory) for directory in folder_paths.get_folder_paths("embeddings")]
        )
    else:
        path = get_model_path("embeddings", tokens)
    learned_tokens, required_extras = load_fill_tokens(path)
    return conditioning_set_values(encode_prompt(clip, learned_tokens, text, tokens), required_extras)
