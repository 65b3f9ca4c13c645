"""Prompt tuning: trainable token embeddings, encoded by frozen text encoders."""

import torch
from comfy.sd import CLIP

from ...embeddings.encoding import PLACEHOLDER_WORD, get_embedding_dims
from ...embeddings.files import VIEWS_SUFFIX, TokenEmbeddings
from ...embeddings.poses import POSE_NETWORK_PREFIX, PoseNetworks
from ..trainable_copies import clone_layer_norm_inputs, copy_submodule

TOKEN_COUNT, VIEW_TOKEN_COUNT = 50, 5  # the paper's 45 + 5; with one view, all 50 are task tokens


class TextEncoders:
    """Frozen, differentiable copies of the text encoders of `clip`."""

    def __init__(self, clip: CLIP, device: torch.device):
        self.clip, self.context_dims = clip, get_embedding_dims(clip)
        dtype = max(clip.cond_stage_model.dtypes, key=lambda dtype: dtype.itemsize)
        self.frozen_model = copy_submodule(clip.patcher, "", device, dtype)
        clone_layer_norm_inputs(self.frozen_model)
        self.frozen_model.reset_clip_options()  # type: ignore[operator]
        if clip.layer_idx is not None:
            self.frozen_model.set_clip_options({"layer": clip.layer_idx})  # type: ignore[operator]
        self.empty_prompt = self.encode_tokens(
            {name: torch.zeros(1, 0, dim) for name, dim in self.context_dims.items()}
        )

    def get_token_ids(self, encoder_name: str, text: str) -> list[int]:
        tokens = self.clip.tokenize(text)[encoder_name.removeprefix("clip_")][0]
        return [token for token, _ in tokens if isinstance(token, int)]

    def compute_mean_embedding(self, encoder_name: str, text: str) -> torch.Tensor:
        """Return the mean input embedding [D] of the tokens of `text`."""
        encoder = getattr(self.frozen_model, encoder_name)
        token_ids = self.get_token_ids(encoder_name, text)
        content_ids = token_ids[1 : max(token_ids.index(encoder.special_tokens["end"]), 2)]
        return encoder.transformer.get_input_embeddings().weight[content_ids].float().mean(0).cpu()

    def encode_tokens(self, embeddings: TokenEmbeddings) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (context, pooled) for each encoder's `embeddings` [B, N, D]. Unlike `CLIP`, encode B in one pass."""
        outputs = []
        for name, batch in embeddings.items():
            start_id, *token_ids = self.get_token_ids(name, f"{PLACEHOLDER_WORD} " * batch.shape[1])
            sequences = [[start_id, *([tokens] if len(tokens) else []), *token_ids[len(tokens) :]] for tokens in batch]
            outputs.append(getattr(self.frozen_model, name).encode(sequences))
        return torch.cat([output[0] for output in outputs], -1), outputs[-1][1]


class LearnedPrompt(torch.nn.Module):
    """LeftRefill's task and view tokens, all initialized to the mean embedding of `description`."""

    def __init__(self, encoders: TextEncoders, description: str, view_count: int, has_poses: bool):
        super().__init__()
        tokens_per_view = VIEW_TOKEN_COUNT if view_count > 1 else 0
        means = {name: encoders.compute_mean_embedding(name, description) for name in encoders.context_dims}
        self.encoder_names = list(means)
        self.task = torch.nn.ParameterDict(
            {name: mean.repeat(TOKEN_COUNT - tokens_per_view, 1) for name, mean in means.items()}
        )
        self.views = torch.nn.ParameterDict(
            {name: mean.repeat(view_count, tokens_per_view, 1) for name, mean in means.items()}
        )
        self.pose = PoseNetworks(encoders.context_dims if has_poses else {})

    def forward(
        self, encoders: TextEncoders, view_count: int, pose_changes: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (context, pooled) for each view, or for each of `pose_changes` [examples * view_count, 4]."""
        embeddings = {
            name: torch.cat([self.task[name].expand(view_count, -1, -1), self.views[name][:view_count]], 1)
            for name in self.encoder_names
        }
        if pose_changes is None:
            return encoders.encode_tokens(embeddings)
        repeated = {name: batch.repeat(len(pose_changes) // view_count, 1, 1) for name, batch in embeddings.items()}
        posed_embeddings, context_offsets = self.pose(repeated, pose_changes)
        context, pooled = encoders.encode_tokens(posed_embeddings)
        return context + context_offsets, pooled

    def export_tokens(self) -> TokenEmbeddings:
        view_tokens = {name + VIEWS_SUFFIX: tokens for name, tokens in self.views.items() if tokens.numel()}
        return {**self.task, **view_tokens, **self.pose.state_dict(prefix=f"{POSE_NETWORK_PREFIX}.")}
