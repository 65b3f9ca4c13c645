"""Fingerprints of a run's inputs, which name its checkpoint: identical inputs resume, and others start a new run.

A changed fingerprint orphans the checkpoints that users have saved. Fingerprints include the `repr` of values such as
`Pose`, and for model patches the qualified names, keyword names and closure order of their functions.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from weakref import WeakKeyDictionary

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ..embeddings.lora import iter_signature_values

SAMPLE_COUNT = 64  # maximum number of weights hashed per model, and of values hashed per tensor in a patch
MAX_PATCH_DEPTH = 12
RUNS_DIRECTORY_NAME = "easel-training"
# Some patches mutate their state during sampling, which must not change the fingerprint of a canceled run.
PATCH_DIGEST_CACHE: WeakKeyDictionary[ModelPatcher, dict[bool, list[str]]] = WeakKeyDictionary()


def hash_values(*values: object) -> str:
    """Return 16 hex digits of the SHA-256 of `values`: a tensor's shape and float32 bytes, any other's `repr`."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            hasher.update(repr(value.shape).encode() + value.detach().to("cpu", torch.float32).numpy().tobytes())
        else:
            hasher.update(repr(value).encode())
    return hasher.hexdigest()[:16]


def hash_checkpoint(model: ModelPatcher, clip: CLIP, vae: VAE) -> tuple[list[str], int | None]:
    """Return (the weight digests of `model`, `clip` and `vae`, the CLIP output layer)."""
    return [hash_model_weights(patcher) for patcher in (model, clip.patcher, vae.patcher)], clip.layer_idx


def hash_model_weights(model: ModelPatcher) -> str:
    """Hash the leading values of a strided sample of the weights of `model`, and of its LoRA patches."""
    # get_key_patches is unusable here: it raises on the scales that quantized layers add to their state dict.
    tensors = dict(model.model.named_parameters(remove_duplicate=False))
    tensors |= model.model.named_buffers(remove_duplicate=False)
    weights = {key: tensors[key] for key in model.model_state_dict() if key in tensors}
    # All clones share one module, so use the backup of every weight that the last loaded clone patched.
    weights |= {key: backup.weight for key, backup in model.backup.items() if key in weights}
    weights |= {key: backup[0] for key, backup in model.hook_backup.items() if key in weights}
    for name, original in model.object_patches_backup.items():
        if isinstance(original, torch.nn.Module):
            weights |= original.state_dict(prefix=f"{name}.")
    sampled_keys = [keys[:: 1 + len(keys) // SAMPLE_COUNT] for keys in (sorted(weights), sorted(model.patches))]
    samples = [(weights.get(key), model.patches.get(key)) for keys in sampled_keys for key in keys]
    return hash_values(*iter_signature_values(samples), sorted(model.object_patches))


def hash_model_patches(model: ModelPatcher, include_sampling_patches: bool) -> list[str]:
    """Return a list with one digest of the non-LoRA patches of `model`, or an empty list if it has none.

    `include_sampling_patches` adds the options, wrappers and injections, which only take effect in a sampler.
    """
    cache = PATCH_DIGEST_CACHE.setdefault(model, {})
    if include_sampling_patches not in cache:
        sampling_patches = [model.model_options, model.wrappers, model.injections, model.weight_wrapper_patches]
        visited = {id(network): network for network in (model.model, model.model.diffusion_model)}
        leaves = list(flatten_patch([model.object_patches, *sampling_patches * include_sampling_patches], visited))
        cache[include_sampling_patches] = [hash_values(*leaves)] if leaves else []
    return cache[include_sampling_patches]


def flatten_patch(value: object, visited: dict[int, object], depth: int = 0) -> Iterator[object]:
    """Yield the names and leaf values reachable from `value`, including closures, but no memory addresses."""
    recurse = partial(flatten_patch, visited=visited, depth=depth + 1)
    if isinstance(value, bool | int | float | str | torch.dtype | None):
        yield value
    elif isinstance(value, torch.Tensor):
        yield value.flatten()[:: 1 + value.numel() // SAMPLE_COUNT]
    elif depth > MAX_PATCH_DEPTH or id(value) in visited or isinstance(value, ModelPatcher | ModuleType):
        return
    elif isinstance(value, dict):
        for key in sorted(value, key=lambda key: hash_values(*recurse(key, visited={}))):
            if leaves := list(recurse(value[key])):
                yield from (*recurse(key), *leaves)
    elif isinstance(value, set | frozenset):
        yield from recurse(dict.fromkeys(value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from recurse(item)
    else:
        visited[id(value)] = value
        yield from recurse(get_object_state(value))


def get_object_state(value: object) -> list[object]:
    """Return the names and members that identify a function, method, partial, class or instance across processes."""
    match value:
        case FunctionType():
            state: list[object] = [value.__qualname__, value.__defaults__, value.__kwdefaults__]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # an unbound free variable
                    state.append(cell.cell_contents)
            return state
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case torch.nn.Module() if hasattr(value, "_orig_mod"):  # torch.compile's state differs between processes
            return ["compiled"]
        case type():  # eps and v_prediction differ only in a base class
            return [base.__qualname__ for base in value.__mro__]
    return [type(value), getattr(value, "__dict__", None)]


def get_runs_directory() -> Path:
    return Path(folder_paths.get_output_directory()) / RUNS_DIRECTORY_NAME
