"""`google/ddpm-cifar10-32` as a ComfyUI MODEL: pretrained weights that are independent of this project."""

import functools
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.model_sampling
import comfy.supported_models_base
import diffusers
import skimage.data
import torch
from comfy.model_base import ModelType
from torch.nn import functional

CIFAR_MODEL_ID = "google/ddpm-cifar10-32"
PREDICTION_TYPES = {"eps": ModelType.EPS, "v": ModelType.V_PREDICTION, "flow": ModelType.FLOW}
EMPTY_CONDITIONING = [[torch.zeros(1, 1, 1), {}]]
SAMPLE_IMAGE_NAMES = ("astronaut", "chelsea", "coffee", "rocket")


class Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3


class CifarConfig(comfy.supported_models_base.BASE):
    latent_format = Pixels
    # ComfyUI calls evenly spaced betas `sqrt_linear`. The shift, for flow prediction, is SD3's.
    sampling_settings = {"beta_schedule": "sqrt_linear", "linear_start": 1e-4, "linear_end": 0.02, "shift": 3.0}


def build_noise_schedule() -> Any:
    return comfy.model_sampling.ModelSamplingDiscrete(CifarConfig({}))


@functools.cache
def load_cifar_network() -> Any:
    return diffusers.UNet2DModel.from_pretrained(CIFAR_MODEL_ID).eval()


class PredictionTypeAdapter(torch.nn.Module):
    """Converts the output of a noise-prediction network to a key of `PREDICTION_TYPES`."""

    dtype = torch.float32

    def __init__(self, prediction_type: str, network: torch.nn.Module):
        super().__init__()
        self.prediction_type, self.network, self.table = prediction_type, network, build_noise_schedule()

    def forward(self, x: torch.Tensor, timesteps: torch.Tensor, **_: Any) -> Any:
        broadcast_shape = (-1, *[1] * (x.ndim - 1))
        if self.prediction_type == "flow":
            time = (timesteps / 1000).view(broadcast_shape)
            noise = self.network(x / torch.hypot(time, 1 - time), self.table.timestep((time / (1 - time)).flatten()))[0]
            return (noise - x) / (1 - time)
        noise = self.network(x, timesteps)[0]
        sigma = self.table.sigma(timesteps).view(broadcast_shape)
        return noise if self.prediction_type == "eps" else noise * (1 + sigma**2).sqrt() - sigma * x


def load_cifar_model(prediction_type: str = "eps") -> Any:
    return wrap_noise_predictor(prediction_type, load_cifar_network())


def wrap_noise_predictor(prediction_type: str, network: torch.nn.Module) -> Any:
    model = comfy.model_base.BaseModel(
        CifarConfig({"disable_unet_model_creation": True}), PREDICTION_TYPES[prediction_type]
    )
    model.diffusion_model = PredictionTypeAdapter(prediction_type, network)
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.ModelPatcher(model, *devices)


def sample_image_crops(count: int) -> torch.Tensor:
    """Return [count, 3, 32, 32] in [-1, 1]: random 128 px crops of scikit-image's images, downscaled 4x."""
    generator, crops = torch.Generator().manual_seed(0), []
    for index in range(count):
        name = SAMPLE_IMAGE_NAMES[index % len(SAMPLE_IMAGE_NAMES)]
        image = torch.from_numpy(getattr(skimage.data, name)()).movedim(-1, 0) / 127.5 - 1
        top, left = (int(torch.randint(side_length - 127, (), generator=generator)) for side_length in image.shape[1:])
        crops.append(functional.avg_pool2d(image[:, top : top + 128, left : left + 128], 4))
    return torch.stack(crops)


def run_diffusers_round_trip(images: torch.Tensor, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (inverted latent at unit variance, reconstruction) from diffusers' DDIM inversion and sampling.

    The schedulers use Stable Diffusion's `steps_offset` of 1 and no sample clipping.
    """
    settings = {"beta_start": 1e-4, "beta_end": 0.02, "clip_sample": False, "steps_offset": 1}
    network = load_cifar_network()
    x, states = images.to(network.device), []
    for scheduler in (diffusers.DDIMInverseScheduler(**settings), diffusers.DDIMScheduler(**settings)):
        scheduler.set_timesteps(steps)
        for timestep in scheduler.timesteps:
            x = scheduler.step(network(x, timestep).sample, timestep, x).prev_sample
        states.append(x.cpu())
    return states[0], states[1]
