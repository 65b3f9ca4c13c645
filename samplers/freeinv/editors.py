"""Feature-injection editors for still images.

Each acts on the steps and layers that FreeInv's authors, or the method's, chose. Attributes that end in `_start` or
`_end` are fractions of the denoising steps.
"""

from typing import cast

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ...attention.intercept import AttentionCall, intercept_attention
from ...families.conditioning import Conditioning, Options
from ...families.family import FAMILIES, UNET, count_self_attention_layers, detect_family
from ...families.support import get_wrapping_hint
from ...families.token_layout import list_blocks
from .injection import Editor, FeatureInjection
from .prompt_alignment import TOKEN_IDS_KEY, compute_token_alignment


def can_inject_values(network: torch.nn.Module) -> bool:
    return bool(detect_family(network).tokens.joint_blocks)


class UNetEditor(Editor):
    """Base class of the editors that require a U-Net with self-attention."""

    name: str

    def __init__(self, model: ModelPatcher, source: Conditioning, positive: Conditioning):
        super().__init__(model, source, positive)
        self.network = model.get_model_object("diffusion_model")
        self.layer_count = count_self_attention_layers(self.network)
        if detect_family(self.network) is not UNET or not self.layer_count:
            raise ValueError(
                f"{self.name} requires a U-Net (SD1.5, SD2, SDXL), but `model` is {type(self.network).__name__}. "
                f"Set `editor` to {'`value_injection` or ' * can_inject_values(self.network)}`none`."
                f"{get_wrapping_hint(self.network)}"
            )


class PromptToPrompt(UNetEditor):
    """Prompt-to-Prompt (Hertz et al., arXiv 2208.01626): attention map injection, for the positive prompt only."""

    name = "Prompt-to-Prompt"
    cross_attention_end, injection_end = 0.4, 0.6

    def __init__(self, model: ModelPatcher, source: Conditioning, positive: Conditioning):
        super().__init__(model, source, positive)
        for input_name, conditioning in (("source", source), ("positive", positive)):
            lengths = [
                (prompt.shape[1], len(extras[TOKEN_IDS_KEY]))
                for prompt, extras in conditioning
                if TOKEN_IDS_KEY in extras
            ]
            if not lengths or any(token_count != id_count for token_count, id_count in lengths):
                raise ValueError(
                    f"`{input_name}` lacks the token ids that Prompt-to-Prompt needs. Encode both prompts with Edit "
                    "Prompts (EditPrompts), with nothing concatenated after it, or choose another `editor`."
                )
        # The blocks at full latent resolution encode texture rather than structure, so they get no self-attention maps.
        finest_block_count = self.network.num_res_blocks[0] + 1
        self.coarse_layers = range(
            count_self_attention_layers(self.network.input_blocks[:finest_block_count]),
            self.layer_count - count_self_attention_layers(self.network.output_blocks[-finest_block_count:]),
        )
        intercept_attention(
            model,
            self.name,
            self.wrap_per_prompt(self.compute_self_attention),
            self.wrap_per_prompt(self.compute_cross_attention),
        )

    def compute_self_attention(self, call: AttentionCall, injection: FeatureInjection) -> torch.Tensor:
        """Attend with the source's queries and keys in `coarse_layers`."""
        is_negative = injection.feature_key.cond_or_uncond
        if is_negative or self.progress >= self.injection_end or call.layer_index not in self.coarse_layers:
            return call.attend(call.query, call.key, call.value)
        return call.attend(*injection.exchange_feature((call.query, call.key)), call.value)

    def compute_cross_attention(self, call: AttentionCall, injection: FeatureInjection) -> torch.Tensor:
        """Give each edited token the attention map of the source token that it is aligned with.

        Applying the alignment to the values is equivalent, and materializes no attention map.
        """
        is_negative = injection.feature_key.cond_or_uncond
        if is_negative or self.progress >= self.cross_attention_end or TOKEN_IDS_KEY not in injection.extras:
            return call.attend(call.query, call.key, call.value)
        token_ids = injection.extras[TOKEN_IDS_KEY]
        # ComfyUI repeats a prompt's tokens to batch it with a longer one.
        key, value = call.key[:, : len(token_ids)], call.value[:, : len(token_ids)]
        source_query, source_key, source_token_ids = injection.exchange_feature((call.query, key, token_ids))
        alignment = compute_token_alignment(source_token_ids, token_ids)
        output = call.attend(source_query, source_key, alignment.to(value) @ value)
        is_inserted = ~alignment.any(0)
        if not is_inserted.any():
            return output
        return output + call.attend(call.query, key, is_inserted.to(value)[:, None] * value)


class PlugAndPlay(UNetEditor):
    """Plug-and-Play (Tumanyan et al., arXiv 2211.12572): ResNet feature and self-attention map injection.

    Injection starts at the second decoder block that has attention.
    """

    name = "Plug-and-Play"
    self_attention_end = 0.5
    injection_end = resnet_injection_end = 0.8

    def __init__(self, model: ModelPatcher, source: Conditioning, positive: Conditioning):
        super().__init__(model, source, positive)
        blocks = self.network.output_blocks
        attention_block_indices = [index for index, block in enumerate(blocks) if count_self_attention_layers(block)]
        self.resnet_block_index = attention_block_indices[:2][-1]
        self.first_layer = self.layer_count - count_self_attention_layers(blocks[self.resnet_block_index :])
        intercept_attention(model, self.name, self.wrap_per_prompt(self.compute_self_attention))
        model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, self.name, self.inject_resnet_features)

    def inject_resnet_features(self, executor: WrapperExecutor, *args: object, **kwargs: object) -> torch.Tensor:
        """Run the U-Net with the source's residual in the ResNet at `resnet_block_index`.

        ComfyUI has no hook between a ResNet's residual and its shortcut, so a torch hook is registered for this pass.
        """
        if self.progress >= self.resnet_injection_end:
            return executor(*args, **kwargs)
        injections = list(self.iterate_injections(cast(Options, args[5]), "features"))

        def replace_residual(_: object, __: object, residual: torch.Tensor) -> torch.Tensor:
            pairs = zip(injections, residual.chunk(len(injections)), strict=True)
            return torch.cat([injection.exchange_feature(chunk) for injection, chunk in pairs])

        resnet = executor.class_obj.output_blocks[self.resnet_block_index][0]
        with resnet.out_layers.register_forward_hook(replace_residual):
            return executor(*args, **kwargs)

    def is_attention_injected(self, call: AttentionCall) -> bool:
        return self.progress < self.self_attention_end and call.layer_index >= self.first_layer

    def compute_self_attention(self, call: AttentionCall, injection: FeatureInjection) -> torch.Tensor:
        """Attend with the source's queries and keys from `first_layer` onward."""
        query, key = call.query, call.key
        if self.is_attention_injected(call):
            query, key = injection.exchange_feature((query, key))
        return call.attend(query, key, call.value)


class MasaCtrl(UNetEditor):
    """MasaCtrl (Cao et al., arXiv 2304.08465): mutual self-attention, from step 4 of 50 and layer 10 of 16."""

    name = "MasaCtrl"
    injection_start, first_layer_fraction, injection_end = 4 / 50, 10 / 16, 1.0

    def __init__(self, model: ModelPatcher, source: Conditioning, positive: Conditioning):
        super().__init__(model, source, positive)
        intercept_attention(model, self.name, self.wrap_per_prompt(self.compute_self_attention))

    def compute_self_attention(self, call: AttentionCall, injection: FeatureInjection) -> torch.Tensor:
        """Attend to the source's keys and values with the edit's queries."""
        key, value = call.key, call.value
        first_layer = round(self.first_layer_fraction * self.layer_count)
        if self.progress >= self.injection_start and call.layer_index >= first_layer:
            key, value = injection.exchange_feature((key, value))
        return call.attend(call.query, key, value)


class ValueInjection(Editor):
    """RF-Edit (Wang et al., arXiv 2411.04746): the last third of the blocks use the source's image-token values."""

    injection_end = 0.2

    def __init__(self, model: ModelPatcher, source: Conditioning, positive: Conditioning):
        super().__init__(model, source, positive)
        network = model.get_model_object("diffusion_model")
        if not can_inject_values(network):
            family_names = ", ".join(family.name for family in FAMILIES if family.tokens.joint_blocks)
            raise ValueError(
                f"Value injection requires one of {family_names}, "
                f"but `model` is {type(network).__name__}. Choose another `editor`.{get_wrapping_hint(network)}"
            )
        self.first_layer = 2 * len(list_blocks(network, detect_family(network).tokens.joint_blocks)) // 3
        intercept_attention(model, "Value injection", self.wrap_per_prompt(self.compute_self_attention))

    def compute_self_attention(self, call: AttentionCall, injection: FeatureInjection) -> torch.Tensor:
        value = call.value
        if self.progress < self.injection_end and call.layer_index >= self.first_layer:
            # Cloned, because `value` is a view of a projection seven times its size.
            image_value = injection.exchange_feature(value[..., call.image_slice, :].clone())
            value = value.slice_scatter(image_value, -2, call.image_slice.start, call.image_slice.stop)
        return call.attend(call.query, call.key, value)
