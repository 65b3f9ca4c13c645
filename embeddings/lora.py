"""Verification that a model has the LoRA that was trained jointly with a token file."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from comfy.model_patcher import ModelPatcher

LORA_NAME_KEY, LORA_SIGNATURE_KEY = "lora_name", "lora_mark"  # in a token file
REQUIRED_LORA_KEY = "easel_needed_lora"  # in a conditioning
SIGNATURE_LENGTH = 64


@dataclass(frozen=True, eq=False)
class RequiredLora:
    name: str
    signature: torch.Tensor  # the first `SIGNATURE_LENGTH` values of one of the LoRA's tensors

    def check_applied(self, model: ModelPatcher) -> None:
        """Raise ValueError unless `model` has this LoRA at nonzero strength; the tokens are invalid without it."""
        active_patches = [patch for patches in model.patches.values() for strength, patch, *_ in patches if strength]
        values = (value for value in iter_signature_values(active_patches) if isinstance(value, torch.Tensor))
        if not any(self.signature.equal(value.to(self.signature)) for value in values):
            raise ValueError(
                f"These tokens were trained with the LoRA {self.name}, and the model does not have it. "
                "Put Load LoRA, with that file, after the checkpoint."
            )


def iter_signature_values(value: object) -> Iterator[object]:
    """Yield each tensor's first `SIGNATURE_LENGTH` values, and each float and string, in the nested patch `value`."""
    if isinstance(value, torch.Tensor):
        yield value.flatten()[:SIGNATURE_LENGTH]
    elif isinstance(value, float | str):
        yield value
    else:
        for element in value if isinstance(value, list | tuple) else getattr(value, "weights", ()):
            yield from iter_signature_values(element)
