"""The learned tokens and the relative pose in the prompt of each novel-view canvas."""

import math
from dataclasses import replace

import torch

from easel.embeddings.encoding import encode_embeddings
from easel.embeddings.poses import load_novel_view_tokens
from easel.harness.miniature.loading import WEIGHTS_DIRECTORY
from easel.harness.token_training import generate_novel_views
from easel.samplers.leftrefill.poses import Pose


@torch.inference_mode()
def test_each_canvas_receives_its_view_tokens_and_relative_pose(turntable_checkpoint):
    model, prompts = turntable_checkpoint.model.clone(), []
    model.set_model_unet_function_wrapper(
        lambda apply_model, step: (
            prompts.append(step["c"]["c_crossattn"]) or apply_model(step["input"], step["timestep"], **step["c"])
        )
    )
    known_poses = [Pose(0), Pose(20), Pose(50)]
    generate_novel_views(
        replace(turntable_checkpoint, model=model), torch.rand(3, 64, 64, 3), known_poses, [Pose(90)], steps=1, cfg=1.0
    )

    tokens = load_novel_view_tokens(WEIGHTS_DIRECTORY / turntable_checkpoint.tokens, turntable_checkpoint.clip)
    for prompt, view_embeddings, azimuth_delta in zip(
        torch.cat(prompts), tokens.view_embeddings, map(math.radians, (20, 30, 40)), strict=True
    ):
        ((encoder_name, embeddings),) = view_embeddings.items()
        pose_token, offset = tokens.pose_networks[encoder_name](
            torch.tensor([[0, math.sin(azimuth_delta), math.cos(azimuth_delta), 0]])
        ).chunk(2, 1)
        ((encoded, _),) = encode_embeddings(
            turntable_checkpoint.clip, {encoder_name: torch.cat([embeddings, pose_token])}, ""
        )
        assert torch.allclose(prompt.cpu(), encoded[0] + offset, atol=1e-4)
