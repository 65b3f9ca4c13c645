"""Novel-view tokens: task and view embeddings, and the MLPs that map a relative pose to an additional token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from comfy.sd import CLIP

from ..families.conditioning import Conditioning
from ..storage import get_tensor_group
from .encoding import build_view_embeddings, encode_embeddings
from .files import TokenEmbeddings, extract_tokens, read_token_file
from .lora import LORA_NAME_KEY, LORA_SIGNATURE_KEY, REQUIRED_LORA_KEY, RequiredLora

POSE_NETWORK_PREFIX = "pose"
PANEL_SIZE_KEY, MAX_POSE_DELTA_KEY = "panel_size", "pose_reach"
NO_POSE_NETWORK_MESSAGE = (
    "has no pose network, so it cannot generate novel views. None is public: train one with Train LeftRefill and the "
    "task `novel views` (see docs/training.md)."
)


class PoseNetworks(torch.nn.ModuleDict):
    """LeftRefill's two-layer pose MLP per text encoder, with a second output that is added to the encoded prompt."""

    def __init__(self, embedding_dims: dict[str, int]):
        super().__init__()
        for encoder, dim in embedding_dims.items():
            self[encoder] = torch.nn.Sequential(
                torch.nn.Linear(4, dim // 2), torch.nn.SiLU(), torch.nn.Linear(dim // 2, 2 * dim)
            )

    def forward(
        self, embeddings: TokenEmbeddings, relative_poses: torch.Tensor
    ) -> tuple[TokenEmbeddings, torch.Tensor]:
        """Append a token for each of `relative_poses` [B, 4] to `embeddings` [B, tokens, embedding_dim].

        Also return the offset [B, 1, context_dim] to add to the encoded prompts.
        """
        outputs = {encoder: network(relative_poses)[:, None].chunk(2, -1) for encoder, network in self.items()}
        extended = {encoder: torch.cat([embeddings[encoder], token], 1) for encoder, (token, _) in outputs.items()}
        return extended, torch.cat([offset for _, offset in outputs.values()], -1)


@dataclass(frozen=True, eq=False)
class NovelViewTokens:
    view_embeddings: list[TokenEmbeddings]  # one entry per canvas of a view sequence
    pose_networks: PoseNetworks
    panel_size: int
    max_pose_delta: torch.Tensor  # maximum change of azimuth, elevation and distance in the training data
    lora: RequiredLora

    def encode_poses(
        self, clip: CLIP, relative_poses: Sequence[tuple[float, ...]], first_view: int = 0
    ) -> Conditioning:
        """Return one batch item for each of `relative_poses`, using view embeddings from index `first_view` on."""
        views = self.view_embeddings[first_view : first_view + len(relative_poses)]
        stacked = {encoder: torch.stack([view[encoder] for view in views]) for encoder in self.pose_networks}
        embeddings, offsets = self.pose_networks(stacked, torch.tensor(relative_poses))
        prompts = [
            encode_embeddings(clip, {encoder: embeddings[encoder][index] for encoder in embeddings}, "")[0]
            for index in range(len(views))
        ]
        encoded = torch.cat([prompt for prompt, _ in prompts])
        pooled = torch.cat([extras["pooled_output"] for _, extras in prompts])
        return [(encoded + offsets.to(encoded), {**prompts[0][1], "pooled_output": pooled})]


def load_novel_view_tokens(path: Path, clip: CLIP) -> NovelViewTokens:
    tensors, metadata = read_token_file(path)
    if not (weights := get_tensor_group(tensors, POSE_NETWORK_PREFIX)):
        raise ValueError(f"{path.name} {NO_POSE_NETWORK_MESSAGE}")
    views = build_view_embeddings(clip, extract_tokens(tensors, path), path.name)
    with torch.device("meta"):
        networks = PoseNetworks({encoder: embeddings.shape[1] for encoder, embeddings in views[0].items()})
    try:
        networks.load_state_dict(weights, assign=True)
        panel_size, max_pose_delta = int(metadata[PANEL_SIZE_KEY]), tensors[MAX_POSE_DELTA_KEY]
        lora = RequiredLora(metadata[LORA_NAME_KEY], tensors[LORA_SIGNATURE_KEY])
    except (RuntimeError, KeyError, ValueError) as error:
        raise ValueError(f"The pose network in {path.name} is incomplete. Train or copy it again.") from error
    return NovelViewTokens(views, networks.float(), panel_size, max_pose_delta, lora)


def load_fill_tokens(path: Path) -> tuple[TokenEmbeddings, dict[str, RequiredLora]]:
    """Return the tokens in `path`, and the conditioning extras that name their required LoRA, if any."""
    tensors, metadata = read_token_file(path)
    if get_tensor_group(tensors, POSE_NETWORK_PREFIX):
        raise ValueError(
            f"{path.name} was trained to turn objects, and cannot fill. Use it in Novel Views, and choose tokens "
            "that were trained for `fill` here."
        )
    lora_name = metadata.get(LORA_NAME_KEY, path.name)
    extras = (
        {REQUIRED_LORA_KEY: RequiredLora(lora_name, tensors[LORA_SIGNATURE_KEY])}
        if LORA_SIGNATURE_KEY in tensors
        else {}
    )
    return extract_tokens(tensors, path), extras
