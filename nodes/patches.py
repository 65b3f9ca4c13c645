"""MODEL patches that work under any sampler."""

from functools import partial

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..attention.cross_view import attend_across_views
from ..attention.intercept import intercept_attention
from ..families.support import can_sample_batch, get_model_name
from ..samplers.fast.patch import apply_fast_sampling
from .schema import build_int_input, build_schema


class BlockCausalAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Patches/Block Causal Attention",
            "Lets the views in a latent batch attend to each other.",
            inputs=[
                io.Model.Input("model", tooltip="A U-Net, Flux, Qwen, Z-Image, Ideogram, MOSS or Fibo model."),
                build_int_input("views", 2, 1, 64, "How many consecutive rows of the batch form a group."),
                io.Combo.Input(
                    "mode", ["causal", "full"], tooltip="`causal`: view i sees views 0 to i. `full`: it sees all."
                ),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, views: int, mode: str) -> io.NodeOutput:
        if views > 1 and not can_sample_batch(model):
            raise ValueError(
                f"Block Causal Attention needs a batch of {views} views, and {get_model_name(model)} takes one image "
                "at a time. Use another model."
            )
        model = model.clone()
        handler = partial(attend_across_views, views=views, causal=mode == "causal")
        intercept_attention(model, "Block Causal Attention", handler)
        return io.NodeOutput(model)


class FastSampling(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Patches/Fast Sampling",
            "Runs the model on some steps only and forecasts the rest: LeftRefill Sampler's `fast`, for any sampler.",
            inputs=[io.Model.Input("model", tooltip="Any diffusion or flow model.")],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        return io.NodeOutput(apply_fast_sampling(model))
