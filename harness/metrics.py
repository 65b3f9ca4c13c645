"""Image quality metrics."""

import torch


def compute_masked_psnr(result: torch.Tensor, ground_truth: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return the PSNR [B] in dB of `result` [B, H, W, C], weighted by `mask` [B, H, W]."""
    mean_squared_error = ((result - ground_truth).square().mean(-1) * mask).sum((1, 2)) / mask.sum((1, 2))
    return -10 * mean_squared_error.log10()


def compute_psnr(results: torch.Tensor, ground_truths: torch.Tensor) -> torch.Tensor:
    return compute_masked_psnr(results, ground_truths, torch.ones(results.shape[:-1]))


def format_mean_with_interval(values: torch.Tensor) -> str:
    """Format the mean of `values` with its 95% confidence interval."""
    interval = f" ± {1.96 * values.std() / len(values) ** 0.5:.2f}" if len(values) > 1 else ""
    return f"{values.mean():.2f}{interval}"


def is_peak_in_region(region: torch.Tensor, heat_maps: torch.Tensor) -> torch.Tensor:
    """Return whether the brightest pixel of each of `heat_maps` [B, H, W, C] lies in `region` [B, H, W]."""
    return region.flatten(1).gather(1, heat_maps.sum(-1).flatten(1).argmax(1, keepdim=True))[:, 0] > 0
