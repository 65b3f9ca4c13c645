"""Full-image PSNR, SSIM and LPIPS, as reported in the LeftRefill paper."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure
from torchmetrics.functional.image.lpips import _LPIPS
from torchvision.transforms.functional import rgb_to_grayscale

from ..imaging.core.geometry import Size
from ..imaging.core.resize import resize_tensor

MAX_SHORT_SIDE_LENGTH = 512


class PaperMetrics:
    """`lpips_backbone` is `alex` (the paper's, from torchvision) or `vgg` (from huggingface.co)."""

    def __init__(self, lpips_backbone: str):
        self.lpips = _LPIPS(net=lpips_backbone, pnet_rand=lpips_backbone == "vgg")
        if lpips_backbone == "vgg":
            state_dict = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
            parameter_names = self.lpips.net.state_dict()
            self.lpips.net.load_state_dict(
                {name: state_dict[f"features.{name.partition('.')[2]}"] for name in parameter_names}
            )

    def __call__(self, results: torch.Tensor, ground_truths: torch.Tensor) -> dict[str, torch.Tensor]:
        pair = [resize_for_metrics(images) for images in (results, ground_truths)]
        gray_pair = [rgb_to_grayscale(images) for images in pair]
        return {
            "PSNR": peak_signal_noise_ratio(*pair, data_range=1.0, reduction="none", dim=(1, 2, 3)).flatten(),
            "SSIM": structural_similarity_index_measure(*gray_pair, data_range=1.0, reduction="none").flatten(),
            f"LPIPS ({self.lpips.pnet_type})": self.lpips(*pair, normalize=True).flatten(),
        }


def resize_for_metrics(images: torch.Tensor) -> torch.Tensor:
    """Downscale `images` [B, H, W, 3] to a short side of at most `MAX_SHORT_SIDE_LENGTH`, as [B, 3, H', W']."""
    size = Size.from_image(images)
    scale = min(MAX_SHORT_SIDE_LENGTH / min(size), 1)
    target_size = Size(*(round(length * scale) for length in size))
    return torch.stack([resize_tensor(image, target_size).clamp(0, 1) for image in images]).movedim(-1, 1)
