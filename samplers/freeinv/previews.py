"""Previews with the source image's detail. ComfyUI's stock previews have only the latent's resolution."""

import comfy.utils
import latent_preview
import torch
from comfy.cli_args import LatentPreviewMethod, args
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from PIL import Image

from ...imaging.core.geometry import Size
from ...imaging.core.resize import resize_tensor
from ..seeded import ProgressCallback

DETAIL_FADE_COLOR_DISTANCE = 0.3  # the RGB distance at which the source's high-frequency detail is fully removed
CHART_PATCH_PIXELS = 32  # side length of one patch of the color chart
RIDGE_WEIGHT = 1e-3


def get_first_frame(latent: torch.Tensor) -> torch.Tensor:
    """Return the first frame [H, W, C] of `latent` [B, C, H, W] or [B, C, T, H, W], as float32 on the CPU."""
    return latent[0].reshape(latent.shape[1], -1, *latent.shape[-2:])[:, 0].movedim(0, -1).to("cpu", torch.float32)


class PreviewRenderer:
    """Renders a prediction as the decoded source plus a linear color change, so that no VAE runs between steps."""

    def __init__(self, model: ModelPatcher, vae: VAE, latent: torch.Tensor):
        process_in, process_out = (model.get_model_object(f"process_latent_{suffix}") for suffix in ("in", "out"))
        image = vae.decode(process_out(latent[:1, :, :1] if latent.ndim == 5 else latent[:1])).flatten(0, -4)[0]
        scale = latent_preview.MAX_PREVIEW_RESOLUTION / max(Size.from_image(image))
        self.size = Size(*(max(1, round(length * scale)) for length in Size.from_image(image)))
        self.source, self.image = get_first_frame(latent), resize_tensor(image[..., :3], self.size)
        self.detail = self.image - resize_tensor(resize_tensor(self.image, Size.from_image(self.source)), self.size)
        # An edit introduces colors that the source lacks, so the ridge regression is fitted on a random color chart.
        chart = torch.rand(8, 8, 3, generator=torch.Generator().manual_seed(0))
        chart = chart.repeat_interleave(CHART_PATCH_PIXELS, 0).repeat_interleave(CHART_PATCH_PIXELS, 1)
        chart_latent = get_first_frame(process_in(vae.encode(chart[None])))
        latent_pixels, rgb_pixels = (
            pixels.flatten(0, 1) - pixels.mean((0, 1))
            for pixels in (chart_latent, resize_tensor(chart, Size.from_image(chart_latent)))
        )
        ridge = RIDGE_WEIGHT * len(latent_pixels) * torch.eye(latent_pixels.shape[1])
        self.latent_to_rgb = torch.linalg.solve(latent_pixels.T @ latent_pixels + ridge, latent_pixels.T @ rgb_pixels)

    def render_prediction(self, prediction: torch.Tensor) -> Image.Image:
        change = resize_tensor((get_first_frame(prediction) - self.source) @ self.latent_to_rgb, self.size)
        detail_fade = (change.norm(dim=-1, keepdim=True) / DETAIL_FADE_COLOR_DISTANCE).clamp(max=1)
        return Image.fromarray((255 * (self.image + change - detail_fade * self.detail).clamp(0, 1)).byte().numpy())


def create_preview_renderer(model: ModelPatcher, vae: VAE | None, latent: torch.Tensor) -> PreviewRenderer | None:
    """Return a renderer for `latent`, or None if `vae` is None or ComfyUI's previews are off or use TAESD."""
    is_enabled = args.preview_method not in (LatentPreviewMethod.NoPreviews, LatentPreviewMethod.TAESD)
    return PreviewRenderer(model, vae, latent) if is_enabled and vae is not None else None


def create_progress_callback(preview: PreviewRenderer | None, model: ModelPatcher, step_count: int) -> ProgressCallback:
    """Return a sampler callback that renders with `preview`, or ComfyUI's stock callback if `preview` is None."""
    if preview is None:
        stock_callback: ProgressCallback = latent_preview.prepare_callback(model, step_count)
        return stock_callback
    progress_bar = comfy.utils.ProgressBar(step_count)
    return lambda step, prediction, _, total: progress_bar.update_absolute(
        step + 1, total, ("JPEG", preview.render_prediction(prediction), latent_preview.MAX_PREVIEW_RESOLUTION)
    )
