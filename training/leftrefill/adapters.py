"""The U-Net parameters that are trained besides the tokens, exported for ComfyUI's stock LoRA loader."""

import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import functional

from ...storage import TensorDict
from ..trainable_copies import get_patched_weight

LORA_RANK = 16
# As in the paper: self-attention, cross-attention and the GEGLU projection.
LORA_LAYER_SUFFIXES = (".to_q", ".to_k", ".to_v", ".to_out.0", ".ff.net.0.proj")
UNET_KEY = "diffusion_model"


class LoraLayer(torch.nn.Module):
    """Low-rank adaptation (LoRA) of `layer`, applied by a forward hook."""

    def __init__(self, layer: torch.nn.Linear):
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(LORA_RANK, layer.in_features) * layer.in_features**-0.5)
        self.up = torch.nn.Parameter(torch.zeros(layer.out_features, LORA_RANK))
        layer.register_forward_hook(self.add_residual)

    def add_residual(self, _: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        return output + functional.linear(functional.linear(inputs[0], self.down.to(output)), self.up.to(output))


class IdentityAdapter(torch.nn.Module):
    """The base adapter, which leaves `unet` frozen."""

    def __init__(self, unet: torch.nn.Module):
        super().__init__()

    def export_lora(self, base_model: ModelPatcher) -> TensorDict:
        return {}


class LoraAdapter(IdentityAdapter):
    def __init__(self, unet: torch.nn.Module):
        super().__init__(unet)
        layers = {name: layer for name, layer in unet.named_modules() if name.endswith(LORA_LAYER_SUFFIXES)}
        self.changes = torch.nn.ModuleDict({name.replace(".", "_"): LoraLayer(layer) for name, layer in layers.items()})

    def export_lora(self, base_model: ModelPatcher) -> TensorDict:
        return {
            f"lora_unet_{layer_name}.lora_{factor_name}.weight": factor.detach().half().cpu()
            for layer_name, layer in self.changes.items()
            for factor_name, factor in layer.named_parameters()
        }


class FullFinetuneAdapter(IdentityAdapter):
    def __init__(self, unet: torch.nn.Module):
        super().__init__(unet)
        self.unet = unet.requires_grad_(True)

    def export_lora(self, base_model: ModelPatcher) -> TensorDict:
        """Return full-rank weight deltas from `base_model`, which ComfyUI's LoRA loader also accepts."""
        deltas = {}
        for key, parameter in self.unet.named_parameters(UNET_KEY):
            layer_name, _, parameter_name = key.rpartition(".")
            delta = parameter.detach().cpu() - get_patched_weight(base_model, key)
            deltas[f"{layer_name}.diff{'_b' * (parameter_name == 'bias')}"] = delta.half()
        return deltas


ADAPTERS = {"tokens": IdentityAdapter, "tokens and LoRA": LoraAdapter, "tokens and U-Net": FullFinetuneAdapter}
