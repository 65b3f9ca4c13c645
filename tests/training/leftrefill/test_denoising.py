"""LeftRefill's denoising loss."""

import random

import pytest
import torch

from easel.training.leftrefill import denoising, run
from easel.training.leftrefill.tasks import CanvasExample


@pytest.mark.usefixtures("embeddings")
def test_loss_is_the_mask_weighted_squared_error_of_the_v_prediction(miniature, fill_config, monkeypatch):
    monkeypatch.setattr(denoising, "sample_noise_times", lambda *_: [0.5])
    objective, _ = run.build_objective(fill_config)
    canvas, mask, calls = torch.rand(1, 64, 128, 3), torch.zeros(1, 64, 128), []
    mask[:, 16:48, 80:104] = 1
    objective.unet.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0][:, :4].cpu(), output.cpu())))
    loss = objective.compute_loss([(CanvasExample(canvas, mask), random.Random(0))])

    ((noisy, prediction),) = calls
    sigma = miniature.model.get_model_object("model_sampling").percent_to_sigma(0.5)
    signal_scale = (1 + sigma**2) ** -0.5
    clean = miniature.model.model.process_latent_in(miniature.vae.encode(canvas)).cpu()
    noise = (noisy - signal_scale * clean) / (signal_scale * sigma)
    errors = (prediction.detach() - signal_scale * (noise - sigma * clean)).square().mean(1)
    weights = torch.where(mask[:, ::8, ::8] == 1, 1, 0.1)
    assert loss.item() == pytest.approx(((weights * errors).sum() / weights.sum()).item(), rel=1e-3)
