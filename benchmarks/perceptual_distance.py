"""A perceptual distance inside a hole, from DINOv2's patch tokens. Unlike PSNR, it does not prefer a blur."""

from functools import cache
from typing import Any

import torch
import transformers
from torch.nn import functional

from ..imaging.core.geometry import Size
from ..imaging.core.masks import find_bounding_box
from ..imaging.core.resize import resize_image, resize_tensor

MODEL_NAME = "facebook/dinov2-small"
CROP_TO_HOLE_RATIO = 1.5
INPUT_SIZE, TOKEN_GRID_SIZE = Size(224, 224), Size(16, 16)
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@cache
def load_model() -> Any:
    return transformers.AutoModel.from_pretrained(MODEL_NAME).eval()


def compute_perceptual_distance(result: torch.Tensor, ground_truth: torch.Tensor, mask: torch.Tensor) -> float:
    """Return the mean cosine distance of the tokens that are more than half inside `mask`. Each batch has one item."""
    hole_box = find_bounding_box(mask[0].numpy())
    assert hole_box is not None
    side_length = round(CROP_TO_HOLE_RATIO * max(hole_box.size))
    crop = hole_box.resize_about_center(Size(side_length, side_length), Size.from_image(result)).slices
    pixels = torch.stack([resize_tensor(image[0][crop], INPUT_SIZE).clamp(0, 1) for image in (result, ground_truth)])
    with torch.inference_mode():
        tokens = load_model()(((pixels - IMAGENET_MEAN) / IMAGENET_STD).movedim(-1, 1)).last_hidden_state[:, 1:]
    is_inside = torch.from_numpy(resize_image(mask[0][crop].numpy(), TOKEN_GRID_SIZE)).flatten() > 0.5
    return float(1 - functional.cosine_similarity(tokens[0], tokens[1], -1)[is_inside].mean())
