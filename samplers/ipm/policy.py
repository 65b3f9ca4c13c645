"""The IPM policy: a small CNN that maps a subject and a prompt to a composition. The architecture is Easel's."""

from pathlib import Path
from typing import NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from comfy.utils import repeat_to_batch_size
from torch import nn
from torch.nn import functional

from ...families.family import describe_context_dim
from ...storage import FileFormat
from .composition import apply_low_pass
from .outpainting import Outpainting

POLICY_FORMAT = FileFormat("policy", "easel_policy_version", 1)
GRID_SIZE, HIDDEN_DIM, POOLING_HEAD_COUNT = 16, 48, 4
DILATIONS = (1, 2, 4, 1)


class InputSpace(NamedTuple):
    """The properties that must match between a policy and a diffusion model."""

    context_dim: int
    latent_format: str

    @classmethod
    def from_model(cls, model: ModelPatcher, prompt: torch.Tensor) -> "InputSpace":
        return cls(prompt.shape[-1], type(model.get_model_object("latent_format")).__name__)

    def __str__(self) -> str:
        return f"{describe_context_dim(self.context_dim)} ({self.latent_format} latents)"


class Policy(nn.Module):
    """A dilated residual CNN on a fixed `GRID_SIZE` grid, so one policy supports every canvas size.

    The submodule names are state-dict keys: `words` projects the prompt, `readers` scores its tokens for attention
    pooling, `styles` embeds the pooled prompt, and `shifts` map that embedding to a bias per layer.
    """

    def __init__(self, space: InputSpace, latent_channels: int):
        super().__init__()
        self.space, context_dim = space, space.context_dim
        self.words = nn.Sequential(nn.LayerNorm(context_dim), nn.Linear(context_dim, HIDDEN_DIM))
        self.readers = nn.Linear(HIDDEN_DIM, POOLING_HEAD_COUNT)
        self.styles = nn.Sequential(nn.Linear(POOLING_HEAD_COUNT * HIDDEN_DIM, 2 * HIDDEN_DIM), nn.SiLU())
        self.entry = nn.Conv2d(latent_channels + 3, HIDDEN_DIM, 3, padding=1)
        self.shifts = nn.ModuleList(nn.Linear(2 * HIDDEN_DIM, HIDDEN_DIM) for _ in DILATIONS)
        self.layers = nn.ModuleList(
            nn.Conv2d(HIDDEN_DIM, HIDDEN_DIM, 3, padding=dilation, dilation=dilation) for dilation in DILATIONS
        )
        self.exit = nn.Conv2d(HIDDEN_DIM, latent_channels, 1)

    def forward(self, subject_latent: torch.Tensor, subject_alpha: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        """Map `subject_latent` [B, C, H, W], its alpha [B, 1, H, W] and `prompt` [B, tokens, D] to a composition."""
        token_features = self.words(prompt)
        prompt_embedding = self.styles((self.readers(token_features).softmax(1).mT @ token_features).flatten(1))
        coordinates = torch.stack(torch.meshgrid([torch.linspace(-1, 1, GRID_SIZE)] * 2, indexing="ij"))
        subject_features = functional.adaptive_avg_pool2d(
            torch.cat([subject_latent * subject_alpha, subject_alpha], 1), GRID_SIZE
        )
        hidden = self.entry(torch.cat([subject_features, coordinates.expand(len(subject_features), -1, -1, -1)], 1))
        for shift, layer in zip(self.shifts, self.layers, strict=True):
            hidden = hidden + shift(prompt_embedding)[..., None, None]
            hidden = hidden + layer(functional.silu(hidden))
        return apply_low_pass(functional.interpolate(self.exit(hidden), subject_latent.shape[-2:], mode="bilinear"))

    def predict_composition(self, scene: Outpainting) -> torch.Tensor:
        """Return the composition for `scene`. Multiple positive prompts are concatenated along the token axis."""
        batch_size = len(scene.subject_alpha)
        prompts = [repeat_to_batch_size(prompt.to("cpu", torch.float32), batch_size) for prompt, _ in scene.prompts[0]]
        return self(scene.subject_latent, scene.subject_alpha, torch.cat(prompts, 1))


def save_policy(policy: Policy, path: Path) -> None:
    POLICY_FORMAT.write(path, policy.state_dict(), family=str(policy.space))


def load_policy(path: Path) -> Policy:
    weights, metadata = POLICY_FORMAT.read(path, "Copy or train it again.")
    if POLICY_FORMAT.version_key not in metadata:
        raise ValueError(f"{path.name} is not an IPM policy. Choose a file that Save IPM Policy wrote.")
    # `family` is "<display name> (<latent format> latents)". The display name may change, so it is not parsed.
    space = InputSpace(len(weights["words.0.bias"]), metadata["family"].split()[-2].removeprefix("("))
    with torch.device("meta"):
        policy = Policy(space, len(weights["exit.bias"]))
    policy.load_state_dict(weights, assign=True)
    return policy.requires_grad_(False)
