"""Prompts that contain their references, for the families whose text encoder or conditioning node reads the images."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from comfy.sd import CLIP, VAE

from ...families.conditioning import PROMPT_SOURCE_KEY, REFERENCE_LATENTS_KEY, Conditioning, PromptSource
from ...families.family import Family
from ...families.reference_formats import PromptEncoder
from ...imaging.core.geometry import Size
from ...imaging.core.progress import track_progress


def get_prompt_source(prompt: Conditioning) -> PromptSource | None:
    """Return what LeftRefill Prompt encoded, or None if `prompt` has another origin or was merged with another."""
    if len(prompt) != 1:
        return None
    ((embedding, extras),) = prompt
    source: PromptSource | None = extras.get(PROMPT_SOURCE_KEY)
    return source if source is not None and (embedding.equal(source.embedding) or not embedding.any()) else None


def has_references(prompt: Conditioning, family: Family) -> bool:
    return any(extras.get(family.references.key) or extras.get(REFERENCE_LATENTS_KEY) for _, extras in prompt)


def encode_prompts_with_images(
    family: Family,
    clip: CLIP | None,
    vae: VAE,
    prompts: tuple[Conditioning, Conditioning],
    image_batches: Sequence[torch.Tensor],
) -> tuple[Conditioning, Conditioning] | None:
    """Encode the texts of `prompts` again with `image_batches`, each [targets, H, W, 3], or return None if impossible.

    Extras that were added after LeftRefill Prompt, such as a ControlNet, are kept.
    """
    encode: PromptEncoder | None = family.references.encode_prompts
    positive_source, negative_source = map(get_prompt_source, prompts)
    if encode is None or not image_batches or positive_source is None or has_references(prompts[0], family):
        return None
    if clip is None or negative_source is None:
        if family.references.node_name is None:  # saved workflows do this, so it cannot be an error
            logging.warning(
                "Easel: %s's text encoder has not seen the references. Connect the sampler's `clip`, and take both "
                "prompts from LeftRefill Prompt.",
                family.name,
            )
        return None
    texts = positive_source.text, negative_source.text
    images_by_target = list(zip(*(batch.split(1) for batch in image_batches), strict=True))
    encoded_by_target = [encode(clip, vae, texts, images) for images in track_progress(images_by_target, 0.5)]
    positive, negative = concatenate_batches(encoded_by_target)
    return (
        replace_encoding(prompts[0], positive_source, positive),
        replace_encoding(prompts[1], negative_source, negative),
    )


def concatenate_batches(items: Sequence[Any]) -> Any:
    """Concatenate the tensors of equally structured `items` on the batch axis. Other values are the first item's."""
    first = items[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(list(items))
    if isinstance(first, dict):
        return {key: concatenate_batches([item[key] for item in items]) for key in first}
    if isinstance(first, list | tuple):
        return [concatenate_batches(values) for values in zip(*items, strict=True)]
    return first


def replace_encoding(prompt: Conditioning, source: PromptSource, encoded: Conditioning) -> Conditioning:
    """Return `encoded` with the extras that were added to `prompt` after `source`, and zeroed if `prompt` is."""
    ((embedding, extras),) = prompt
    added_extras = {key: value for key, value in extras.items() if key not in (*source.keys, PROMPT_SOURCE_KEY)}
    return [(new_embedding * embedding.any(), new_extras | added_extras) for new_embedding, new_extras in encoded]


def requires_complete_prompts(family: Family, prompts: tuple[Conditioning, Conditioning], image_count: int) -> bool:
    """Return whether the references must already be in `prompts`, because appending them would omit a part."""
    if family.references.node_name is None:
        return False
    needs_text_encoder = family.references.encode_prompts is not None and image_count > 0
    return needs_text_encoder or any(has_references(prompt, family) for prompt in prompts)


def check_first_reference_size(family: Family, positive: Conditioning, latent_size: Size) -> None:
    """Raise ValueError if `family` aligns its result with the first reference, and that is not of `latent_size`."""
    if (size_remedy := family.references.size_remedy) is None:
        return
    for _, extras in positive:
        if (size := Size(*extras[family.references.key][0].shape[-2:])) != latent_size:
            raise ValueError(
                f"The prompt's first image has a latent of {size} but the crop's is {latent_size}, which shifts "
                f"{family.name}'s result. In {family.references.node_name}, connect Stitch Canvas's `crop` as the "
                f"first image, and {size_remedy}. Or use LeftRefill Prompt, and connect this node's `clip`."
            )
