"""Model families, detected from a network's attributes so that fine-tunes and third-party loaders are supported."""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

import torch
from comfy.ldm.modules.attention import BasicTransformerBlock

from . import reference_formats
from .reference_formats import ReferenceFormat
from .scheduler_nodes import FLUX2_SCHEDULER, IDEOGRAM_SCHEDULER, SchedulerNode

MODEL_NAMES_BY_CONTEXT_DIM = {
    768: "SD1.5",
    1024: "SD2",
    1280: "the SDXL refiner",
    2048: "SDXL",
    3584: "Qwen-Image",
    4096: "Flux or SD3",
    7680: "Flux.2 Klein 4B",
    12288: "Flux.2 Klein 9B",
    15360: "Flux.2 dev",
}


class SamplerPreset(NamedTuple):
    """The values that the fill sampler's automatic widget settings resolve to."""

    steps: int
    cfg: float
    guidance: float | None = None
    sampler_name: str = "euler"
    scheduler: str = "simple"


type TokenOrder = Literal["picture only", "text first", "picture last", "text last", "text between"]


class TokenFormat(NamedTuple):
    """Where a transformer's tokens attend. `token_layout.py` derives their index ranges from this."""

    joint_blocks: tuple[str, ...] = ()  # attribute paths of the block lists that see all tokens
    image_blocks: tuple[str, ...] = ()  # of the earlier ones, whose sequence starts with the image
    patch_size: int | None = None  # latent pixels per token side; None reads the network's `patch_size`
    reference_patch_size: int | None = None  # None if it equals `patch_size`
    has_causal_prefix: bool = False  # the text and the references do not attend to the image
    has_cross_attention: bool = False  # the blocks also read the prompt directly


NO_TOKEN_FORMAT = TokenFormat()
# LeftRefill's DDIM with eta = 1. The presets with `guidance`, and Qwen-Image's, come from ComfyUI's editing templates.
LEFTREFILL_PRESET = SamplerPreset(50, 2.5, sampler_name="euler_ancestral", scheduler="ddim_uniform")
FLUX_FILL_PRESET = SamplerPreset(20, 1, 30)
CFG_PRESET = SamplerPreset(20, 4)
# For a network that may be distilled: fewer steps would blur a base model, and CFG would oversaturate a distilled one.
NO_CFG_PRESET = SamplerPreset(20, 1)


@dataclass(frozen=True)
class Family:
    """Properties of one architecture. The downscale factor and the sigmas are read from the VAE and the model."""

    name: str
    required_attributes: tuple[str, ...]  # present on the family's networks and ControlNets
    prompt_layer_suffix: str  # name suffix of the first layer that takes the text embedding
    token_order: TokenOrder | None = None  # in self-attention; None if unknown
    preset: SamplerPreset = CFG_PRESET
    excluded_attributes: tuple[str, ...] = ()  # set only on other architectures that have `required_attributes`
    takes_pixel_mask: bool = False  # inpainting variants take a full-resolution mask, pixel-unshuffled into channels
    takes_reference_latents: bool = False  # reference tokens follow the image tokens
    uses_references_by_default: bool = False  # references are passed as `reference_latents` unless overridden
    prompt_slice_layers: str | None = None  # attribute that lists the layers which each read a further prompt slice
    references: ReferenceFormat = reference_formats.LATENT_REFERENCES
    scheduler_node: SchedulerNode | None = None  # replaces the `simple` scheduler
    turbo_sigmas: tuple[float, ...] = ()  # of a step-distilled variant that has the same architecture
    flow_map_steps: int | None = None  # replaces the preset's on a variant that is a flow map
    has_general_preset: bool = False  # IPM and FreeInv also use `preset`, instead of their own defaults
    tokens: TokenFormat = NO_TOKEN_FORMAT

    def matches_network(self, network: torch.nn.Module | None) -> bool:
        if any(getattr(network, name, None) for name in self.excluded_attributes):
            return False
        try:
            return all(attrgetter(name)(network) is not None for name in self.required_attributes)
        except AttributeError:
            return False


FLUX_ATTRIBUTES = ("double_blocks", "single_blocks", "txt_in.in_features", "img_in", "patch_size")
FLUX_TOKENS = TokenFormat(("double_blocks", "single_blocks"))
UNET = Family(
    "U-Net",
    ("input_blocks",),
    "attn2.to_k",
    "picture only",
    LEFTREFILL_PRESET,
    excluded_attributes=("use_temporal_resblocks",),
)
# Kontext has the same architecture as Flux dev, which was not trained on references and is far more common.
FLUX = Family(
    "Flux",
    (*FLUX_ATTRIBUTES, "process_img", "vector_in"),
    "txt_in",
    "text first",
    SamplerPreset(20, 1, 2.5),
    takes_pixel_mask=True,
    tokens=FLUX_TOKENS,
    takes_reference_latents=True,
)
FLUX2 = Family(
    "Flux.2",
    (*FLUX_ATTRIBUTES, "process_img", "double_stream_modulation_img"),
    "txt_in",
    "text first",
    NO_CFG_PRESET._replace(guidance=4),
    takes_reference_latents=True,
    uses_references_by_default=True,
    scheduler_node=FLUX2_SCHEDULER,
    tokens=FLUX_TOKENS,
)
CHROMA = Family(
    "Chroma",
    (*FLUX_ATTRIBUTES, "distilled_guidance_layer"),
    "txt_in",
    "text first",
    excluded_attributes=("nerf_blocks",),
    tokens=FLUX_TOKENS,
)
QWEN = Family(
    "Qwen-Image",
    ("transformer_blocks", "txt_norm", "time_text_embed.time_proj", "process_img", "default_ref_method"),
    "txt_in",
    "text first",
    takes_reference_latents=True,
    uses_references_by_default=True,
    references=reference_formats.QWEN_EDIT_REFERENCES,
    tokens=TokenFormat(("transformer_blocks",)),
)
Z_IMAGE = Family(
    "Z-Image",
    ("cap_embedder", "context_refiner", "noise_refiner", "pad_tokens_multiple"),
    "cap_embedder.1",
    "text first",
    NO_CFG_PRESET,
    excluded_attributes=("dec_net", "masked_pad_multiple"),
    tokens=TokenFormat(("layers",), ("noise_refiner",)),
)
describe_editing_family = partial(
    Family, takes_reference_latents=True, uses_references_by_default=True, has_general_preset=True
)
QWEN21 = describe_editing_family(
    "Qwen Image 2.1",
    ("transformer_blocks", "txt_in.text_norm", "modulation", "build_sequence"),
    "txt_in.in_layer",
    "picture last",
    SamplerPreset(25, 1),
    references=reference_formats.QWEN21_REFERENCES,
    turbo_sigmas=(1, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568, 0),
    tokens=TokenFormat(("transformer_blocks",), patch_size=1, has_causal_prefix=True),
)
H3_IMAGE = describe_editing_family(
    "MiniMax H3 Image",
    ("blocks", "token_refiner", "video_patch_proj", "pdd_sigmas"),
    "condition_proj",
    "picture last",
    SamplerPreset(6, 1),
    references=reference_formats.H3_REFERENCES,
    tokens=TokenFormat(("blocks",), patch_size=2),
)
IDEOGRAM = describe_editing_family(
    "Ideogram 4.6",
    ("layers", "llm_cond_proj", "ref_latent_proj"),
    "llm_cond_proj",
    "picture last",
    SamplerPreset(12, 1),
    scheduler_node=IDEOGRAM_SCHEDULER,
    tokens=TokenFormat(("layers",), patch_size=1, reference_patch_size=2),
)
FLUX3 = describe_editing_family(
    "Flux 3",
    ("content_mode_blocks", "single_blocks", "txt_in"),
    "txt_in",
    "text last",
    SamplerPreset(50, 1),
    flow_map_steps=16,
    tokens=TokenFormat(("single_blocks",), ("content_mode_blocks.image",), patch_size=1),
)
MOSS = describe_editing_family(
    "MOSS-Image",
    ("layers", "video_embedder", "shared_block_modulation"),
    "text_embedder.proj",
    "text between",
    SamplerPreset(30, 4, scheduler="normal"),
    references=reference_formats.MOSS_REFERENCES,
    tokens=TokenFormat(("layers",), patch_size=1),
)
FIBO2 = describe_editing_family(
    "Fibo 2",
    ("layers", "perceiver", "injection_layers"),
    "cross_attention.to_kv",
    "text first",
    SamplerPreset(50, 5),
    prompt_slice_layers="injection_layers",
    references=reference_formats.FIBO2_REFERENCES,
    tokens=TokenFormat(("layers",), ("noise_refiner",), patch_size=1, has_cross_attention=True),
)
SD3 = Family("SD3", ("joint_blocks", "context_embedder", "x_embedder"), "context_embedder")
WAN = Family("Wan", ("blocks", "patch_embedding", "text_embedding", "time_projection"), "text_embedding.0")
LTX_VIDEO = Family(
    "LTX-Video",
    ("transformer_blocks", "patchify_proj", "adaln_single"),
    "caption_projection.linear_1",
    excluded_attributes=("audio_patchify_proj",),
)
UNKNOWN = Family("unknown", (), "txt_in", preset=NO_CFG_PRESET)
FAMILIES = (
    UNET,
    FLUX2,
    FLUX,
    CHROMA,
    QWEN,
    Z_IMAGE,
    QWEN21,
    H3_IMAGE,
    IDEOGRAM,
    FLUX3,
    MOSS,
    FIBO2,
    SD3,
    WAN,
    LTX_VIDEO,
    UNKNOWN,
)


def detect_family(network: torch.nn.Module | None) -> Family:
    return next(family for family in FAMILIES if family.matches_network(network))


def get_input_channel_ratio(network: torch.nn.Module) -> float:
    in_channels, out_channels = attrgetter("in_channels", "out_channels")(network)
    return in_channels / out_channels


def is_flux_fill(network: torch.nn.Module) -> bool:
    """Detect Flux Fill, which declares no concat keys, by its input channels: two latents plus the mask."""
    return detect_family(network).takes_pixel_mask and get_input_channel_ratio(network) > 2


def can_take_references(network: torch.nn.Module) -> bool:
    """Return whether `network` accepts reference latents. Flux Fill, Canny and Depth have too many input channels."""
    family = detect_family(network)
    return family.takes_reference_latents and not (family.takes_pixel_mask and get_input_channel_ratio(network) > 1)


def get_network_preset(network: torch.nn.Module) -> SamplerPreset:
    family = detect_family(network)
    if family.flow_map_steps is not None and is_flow_map(network):
        return family.preset._replace(steps=family.flow_map_steps)
    return FLUX_FILL_PRESET if is_flux_fill(network) else family.preset


def is_flow_map(network: torch.nn.Module) -> bool:
    """Detect a step-distilled network that predicts the mean velocity from one sigma to the next."""
    return bool(getattr(network, "flow_map", False)) or getattr(network, "time_r_in", None) is not None


def is_guidance_distilled(network: torch.nn.Module) -> bool:
    return bool(getattr(getattr(network, "params", None), "guidance_embed", False))


def get_context_dim(network: torch.nn.Module | None) -> int | None:
    """Return the text embedding dimension that `network` (a model or ControlNet) takes, or None if undetermined."""
    family, layers = detect_family(network), () if network is None else network.named_modules()
    prompt_layers = (layer for name, layer in layers if name.endswith(family.prompt_layer_suffix))
    slice_dim: int | None = getattr(next(prompt_layers, None), "in_features", None)
    if slice_dim is None or family.prompt_slice_layers is None:
        return slice_dim
    return slice_dim * (1 + len(getattr(network, family.prompt_slice_layers)))


def describe_context_dim(context_dim: int) -> str:
    return MODEL_NAMES_BY_CONTEXT_DIM.get(context_dim, f"a model with {context_dim}-wide text embeddings")


def count_self_attention_layers(network: torch.nn.Module) -> int:
    """Count the self-attention layers of `network`, which is a U-Net or one of its submodules."""
    return sum(isinstance(layer, BasicTransformerBlock) for layer in network.modules())
