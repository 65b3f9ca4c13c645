"""ComfyUI's CLIP text model, made trainable on the caption vocabulary and one learned task prompt."""

import comfy.clip_model
import comfy.ops
import torch
from comfy.text_encoders.sd2_clip import SD2ClipHTokenizer

from ..networks import CLIP_CONFIG, CONTEXT_DIM
from ..scenes import CAPTION_WORDS
from .optimization import initialize_weights

TASK_PLACEHOLDER = "<task>"
TASK_TOKEN_COUNT = 8


class TextEncoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = SD2ClipHTokenizer()
        self.word_ids = sorted(set(self.get_token_ids(" ".join(CAPTION_WORDS))))
        self.word_rows = torch.nn.Parameter(0.3 * torch.randn(len(self.word_ids), CONTEXT_DIM))
        self.task_rows = torch.nn.Parameter(0.3 * torch.randn(TASK_TOKEN_COUNT, CONTEXT_DIM))
        config = {**CLIP_CONFIG, "hidden_act": "gelu", "max_position_embeddings": 77, "eos_token_id": 49407}
        self.clip = initialize_weights(
            comfy.clip_model.CLIPTextModel_(config, torch.float32, "cpu", comfy.ops.manual_cast)
        )
        torch.nn.init.normal_(self.clip.embeddings.position_embedding.weight, std=0.05)
        del self.clip.embeddings.token_embedding  # 49,408 rows, of which the scenes use about thirty

    def get_token_ids(self, text: str) -> list[int]:
        return [token for token, _ in self.tokenizer.tokenize_with_weights(text)[0]]

    def get_embedding_indices(self, text: str) -> list[int]:
        start, *rest = (self.word_ids.index(token) for token in self.get_token_ids(text.removeprefix(TASK_PLACEHOLDER)))
        task = range(len(self.word_ids), len(self.word_ids) + TASK_TOKEN_COUNT * text.startswith(TASK_PLACEHOLDER))
        return [start, *task, *rest][:77]

    def forward(self, texts: list[str]) -> torch.Tensor:
        unique_texts = sorted(set(texts))
        return self.encode(self.embed(unique_texts))[[unique_texts.index(text) for text in texts]]

    def encode_view_prompts(self, view_embeddings: torch.Tensor) -> torch.Tensor:
        """Encode one prompt per view: the task tokens followed by its row of `view_embeddings` [views, tokens, C]."""
        task = self.embed([TASK_PLACEHOLDER]).expand(len(view_embeddings), -1, -1)
        return self.encode(
            torch.cat([task[:, : 1 + TASK_TOKEN_COUNT], view_embeddings, task[:, 1 + TASK_TOKEN_COUNT :]], 1)[:, :77]
        )

    def embed(self, texts: list[str]) -> torch.Tensor:
        return torch.cat([self.word_rows, self.task_rows])[
            torch.tensor([self.get_embedding_indices(text) for text in texts])
        ]

    def encode(self, embeddings: torch.Tensor) -> torch.Tensor:
        # ComfyUI's CLIP adds its residuals in place, so autograd must keep copies.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            _, penultimate, _ = self.clip(embeds=embeddings, num_tokens=[1] * len(embeddings), intermediate_output=-2)
        return penultimate
