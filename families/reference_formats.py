"""How a family takes reference images. Where the text encoder reads them, ComfyUI's own node for the family is called.

The node modules are imported on use: they import all of ComfyUI's nodes, and an older ComfyUI lacks some of them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from comfy.sd import CLIP, VAE
from node_helpers import conditioning_set_values

from .conditioning import H3_REFERENCES_KEY, REFERENCE_LATENTS_KEY, Conditioning

# (clip, vae, (positive text, negative text), images of [1, H, W, 3]) -> (positive, negative), both with the references
type PromptEncoder = Callable[[CLIP, VAE, tuple[str, str], Sequence[torch.Tensor]], Sequence[Conditioning]]

QWEN_EDIT_MAX_IMAGE_COUNT = 3


@dataclass(frozen=True)
class ReferenceFormat:
    """By default, a list of latents that may be appended to any encoded prompt."""

    node_name: str | None = None  # the node whose prompts are complete: no reference may be appended to them
    encode_prompts: PromptEncoder | None = None  # set if the text encoder reads the images
    key: str = REFERENCE_LATENTS_KEY  # of the list of references in a prompt's extras
    encoder_key: str | None = None  # of a list with one entry per image that the text encoder has read
    default_method: str | None = None  # the position encoding, for a prompt that sets none
    # Set if a first reference of another size than the target shifts the result: how to make the node keep its size.
    size_remedy: str | None = None


def name_images(images: Sequence[torch.Tensor], prefix: str = "image_") -> dict[str, torch.Tensor]:
    return {f"{prefix}{number}": image for number, image in enumerate(images, 1)}


def add_unresized_latents(
    prompts: Iterable[Conditioning], vae: VAE, images: Sequence[torch.Tensor]
) -> list[Conditioning]:
    """Add the latents of `images` to `prompts`, for a node that would resize them and so misalign them."""
    extras = {REFERENCE_LATENTS_KEY: [vae.encode(image) for image in images]}
    return [conditioning_set_values(prompt, extras) for prompt in prompts]


def encode_qwen_edit_prompts(
    clip: CLIP, vae: VAE, texts: tuple[str, str], images: Sequence[torch.Tensor]
) -> list[Conditioning]:
    from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus

    if len(images) > QWEN_EDIT_MAX_IMAGE_COUNT:
        raise ValueError(
            f"Qwen-Image-Edit's text encoder reads up to {QWEN_EDIT_MAX_IMAGE_COUNT} images, and this fill has "
            f"{len(images)}. Connect fewer references."
        )
    prompts = (TextEncodeQwenImageEditPlus.execute(clip, text, **name_images(images, "image"))[0] for text in texts)
    return add_unresized_latents(prompts, vae, images)


def encode_qwen21_prompts(
    clip: CLIP, vae: VAE, texts: tuple[str, str], images: Sequence[torch.Tensor]
) -> list[Conditioning]:
    from comfy_extras.nodes_qwen import TextEncodeQwenImage21

    return list(TextEncodeQwenImage21.execute(clip, *texts, vae, resolution=0, images=name_images(images)).args[:2])


def encode_h3_prompts(
    clip: CLIP, vae: VAE, texts: tuple[str, str], images: Sequence[torch.Tensor]
) -> list[Conditioning]:
    """Encode the latents once, with the positive prompt."""
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3ImageConditioning

    positive, negative = (
        MiniMaxH3ImageConditioning.execute(clip, text, 0, 0, prompt_vae, name_images(images))[0]
        for text, prompt_vae in zip(texts, (vae, None), strict=True)
    )
    return [positive, conditioning_set_values(negative, {H3_REFERENCES_KEY: positive[0][1][H3_REFERENCES_KEY]})]


def encode_fibo2_prompts(
    clip: CLIP, vae: VAE, texts: tuple[str, str], images: Sequence[torch.Tensor]
) -> list[Conditioning]:
    from comfy_extras.nodes_fibo2 import TextEncodeFibo2

    if not texts[0].strip():
        raise ValueError("Fibo 2's text encoder ignores the references if `text` is empty. Write an instruction.")
    height, width = images[0].shape[1:3]
    prompts = TextEncodeFibo2.execute(clip, *texts, None, name_images(images), width, height).args[:2]
    return add_unresized_latents(prompts, vae, images)


LATENT_REFERENCES = ReferenceFormat()
# It has no `node_name`: a prompt from its node, without the VAE, is completed by appending the latents.
QWEN_EDIT_REFERENCES = ReferenceFormat(encode_prompts=encode_qwen_edit_prompts)
QWEN21_REFERENCES = ReferenceFormat(
    "Text Encode Qwen Image 2.1", encode_qwen21_prompts, encoder_key="image_slots", size_remedy="set `resolution` to 0"
)
H3_REFERENCES = ReferenceFormat("MiniMax H3 Image Conditioning", encode_h3_prompts, H3_REFERENCES_KEY)
FIBO2_REFERENCES = ReferenceFormat(
    "TextEncodeFibo2", encode_fibo2_prompts, size_remedy="give it no other image, and the crop's size"
)
# The method is that of Moss-Image-Edit, the LoRA of ComfyUI's template, whose text encoder reads no image.
MOSS_REFERENCES = ReferenceFormat("Text Encode MOSS-Image Edit", default_method="index_timestep_zero_text_start")
