"""GPUs simulated on the CPU, which raise as CUDA does when an operation mixes tensors from two devices.

The simulated devices are `cpu:1` and `cpu:2`, so ComfyUI calls no CUDA function. Backward passes are not checked.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import comfy.model_management
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU, GPU, OTHER_GPU = torch.device("cpu"), torch.device("cpu", 1), torch.device("cpu", 2)
# These accept tensors from any devices, and their results already have the correct device.
UNCHECKED_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "untyped_storage", "backward"}
CONCATENATING_FUNCTIONS = {"cat", "stack"}  # other functions accept a 0-dimensional CPU tensor as a scalar


def get_simulated_device(tensor: torch.Tensor) -> torch.device:
    """Return the device recorded on `tensor`'s storage, which its views and parameters share."""
    return getattr(tensor.untyped_storage(), "simulated_device", CPU)


def collect_tensors(*values: Any) -> list[torch.Tensor]:
    """Return the tensors nested in `values`. This runs several times per torch call, where `tree_leaves` is slow."""
    tensors: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list, dict)):
            tensors += collect_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


def assign_device[Result](result: Result, device: torch.device) -> Result:
    for tensor in collect_tensors(result):
        tensor.untyped_storage().simulated_device = device  # type: ignore[attr-defined]
    return result


class SimulatedDevices(TorchFunctionMode):
    """Tracks and checks simulated devices on the thread that enters this mode."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if func == torch.Tensor.device.__get__:
            return get_simulated_device(args[0])
        if name in UNCHECKED_FUNCTIONS:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "type_as", "as_tensor") and isinstance(args[0], torch.Tensor):
            device_arguments = (
                argument
                for argument in (*args[1:], *kwargs.values())
                if isinstance(argument, str | torch.device | torch.Tensor)
            )
            return self.simulate_transfer(func, args, kwargs, CPU if name == "cpu" else next(device_arguments, args[0]))

        inputs = collect_tensors(args, kwargs)
        if name in ("__getitem__", "__setitem__"):  # indices may come from the CPU
            inputs = [args[0], *(index for index in collect_tensors(args[1]) if get_simulated_device(index) != CPU)]
            if any(isinstance(index, torch.Tensor | range) for index in tree_leaves(args[1])):
                inputs += collect_tensors(args[2:])  # only slice assignment accepts values from any device
        devices = {
            get_simulated_device(tensor)
            for tensor in inputs
            if tensor.ndim or name in CONCATENATING_FUNCTIONS or get_simulated_device(tensor) != CPU
        }
        if len(devices) > 1 or (name in ("numpy", "__array__") and devices - {CPU}):
            raise RuntimeError(f"`{name}` was given tensors on the wrong device: {sorted(map(str, devices))}.")
        device = torch.device(kwargs.get("device") or next(iter(devices), CPU))
        result = func(*args, **kwargs | ({"device": CPU} if device in (GPU, OTHER_GPU) and "device" in kwargs else {}))
        return result if device == CPU else assign_device(result, device)

    @staticmethod
    def simulate_transfer(
        func: Callable[..., Any], args: Any, kwargs: Any, target: str | torch.device | torch.Tensor
    ) -> Any:
        device = get_simulated_device(target) if isinstance(target, torch.Tensor) else torch.device(target)
        result = func(*args, **kwargs)
        if device == get_simulated_device(args[0]) and result.dtype == args[0].dtype and not kwargs.get("copy"):
            return args[0]
        return assign_device(result.clone(), device)


@contextmanager
def simulate_gpu(gpu_only: bool = False) -> Iterator[None]:
    """Make ComfyUI use the simulated GPU. Models must be loaded inside this context.

    With `gpu_only`, as with ComfyUI's `--gpu-only` flag, node outputs also stay on the GPU.
    """
    devices = {"get_torch_device": GPU, "text_encoder_device": GPU, "intermediate_device": GPU if gpu_only else CPU}
    replacements: dict[str, Any] = {name: lambda device=device: device for name, device in devices.items()}
    with patch.multiple(comfy.model_management, **replacements), SimulatedDevices():
        try:
            yield
        finally:
            with torch.inference_mode():
                comfy.model_management.unload_all_models()
