"""Validation that a prompt has all parts of its references, on a family whose own node must encode them."""

from .conditioning import REFERENCE_LATENTS_KEY, Extras
from .family import Family


def describe_remedy(family: Family) -> str:
    node_name = family.references.node_name or "its text encoding node"
    remedy = f"Take both prompts from {node_name}, with its `vae` and Stitch Canvas's `crop` and `references`."
    if family.references.encode_prompts is None:
        return f"{remedy} Or take both from LeftRefill Prompt."
    return f"{remedy} Or take both from LeftRefill Prompt, unaltered, through a fill node whose `clip` is connected."


def check_reference_count(family: Family, image_count: int, extras: Extras) -> None:
    """Raise ValueError unless a prompt's `extras` has `image_count` or more references in `family`'s format."""
    if (count := len(extras.get(family.references.key) or ())) < image_count:
        hint = " Give each image its own input on that node. To omit the crop on purpose, set `show` to `references`."
        raise ValueError(
            f"{family.name} takes its references with the prompt, and a prompt has {count or 'none'} of this fill's "
            f"images. {describe_remedy(family)}{hint if count else ''}"
        )


def check_prompt_references(family: Family, image_count: int, extras: Extras) -> None:
    """Validate the `extras` of a prompt that must come from `family`'s node, with `image_count` or more images."""
    encoder_key = family.references.encoder_key
    if extras.get(REFERENCE_LATENTS_KEY) and (
        family.references.key != REFERENCE_LATENTS_KEY
        or (encoder_key is not None and len(extras.get(encoder_key, ())) < len(extras[REFERENCE_LATENTS_KEY]))
    ):
        raise ValueError(
            f"A prompt has reference latents that {family.name}'s text encoder has not seen. {describe_remedy(family)}"
        )
    check_reference_count(family, image_count, extras)
