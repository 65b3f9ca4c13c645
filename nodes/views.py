"""Novel view synthesis nodes."""

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from comfy_api.latest import io

from ..embeddings.poses import NO_POSE_NETWORK_MESSAGE, load_novel_view_tokens
from ..imaging.photometric.references import read_references
from ..samplers.leftrefill.novel_views import ViewSampler, build_reference_views, check_view_model
from ..samplers.leftrefill.poses import MAX_POSE_COUNT, format_poses, generate_orbit, parse_poses
from .fill.prompt import NO_TOKENS
from .model_files import compute_model_digest, get_model_path
from .progress import show_progress
from .schema import build_cfg_input, build_checkpoint_inputs, build_int_input, build_schema, build_seed_input

AUTOREGRESSIVE = "autoregressive"


class NovelViews(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Views/Novel Views",
            "Shows an object from other angles, with tokens that Train LeftRefill made for `novel views`.",
            inputs=[
                *build_checkpoint_inputs("The checkpoint, with the LoRA that was trained with the tokens."),
                io.Image.Input("reference", tooltip="One to four views of the object, on white or cut out."),
                io.Combo.Input(
                    "tokens",
                    [NO_TOKENS, *folder_paths.get_filename_list("embeddings")],
                    tooltip="A file with a pose network. None is public; Train LeftRefill makes one.",
                ),
                io.String.Input(
                    "reference_poses",
                    default="0",
                    multiline=True,
                    tooltip="A line for each reference: `azimuth, elevation, distance`. Only differences count.",
                ),
                io.String.Input(
                    "poses", default="90\n180\n270", multiline=True, tooltip="A line for each new view, or wire Orbit."
                ),
                io.Combo.Input(
                    "mode",
                    ["from references", AUTOREGRESSIVE],
                    tooltip="`from references` makes each view by itself. `autoregressive` lets finished views guide "
                    "later ones, and passes their errors on.",
                ),
                io.Boolean.Input(
                    "adaptive_mask", default=False, tooltip="Drafts each view, then paints only around the draft."
                ),
                build_seed_input(),
                build_int_input("steps", 50, 1, 500, "For each view. The authors use 50."),
                build_cfg_input(2.5, "How strongly the pose pulls. The authors use 2.5."),
                io.Mask.Input("cutout_mask", optional=True, tooltip="Load Image's mask: 1 where it is transparent."),
                io.Mask.Input("subject_mask", optional=True, tooltip="A segmenter's mask: 1 on the object."),
            ],
            outputs=[io.Image.Output(display_name="views")],
        )

    @classmethod
    def fingerprint_inputs(cls, tokens: str | None = None, **_: object) -> str | None:
        return compute_model_digest("embeddings", tokens)

    @classmethod
    @show_progress
    def execute(
        cls,
        model: ModelPatcher,
        clip: CLIP,
        vae: VAE,
        reference: torch.Tensor,
        tokens: str,
        reference_poses: str,
        poses: str,
        mode: str,
        adaptive_mask: bool,
        seed: int,
        steps: int,
        cfg: float,
        cutout_mask: torch.Tensor | None = None,
        subject_mask: torch.Tensor | None = None,
    ) -> io.NodeOutput:
        check_view_model(model)
        if tokens == NO_TOKENS:
            raise ValueError(f"`tokens` is `{NO_TOKENS}`, which {NO_POSE_NETWORK_MESSAGE}")
        view_tokens = load_novel_view_tokens(get_model_path("embeddings", tokens), clip)
        references = read_references(reference, cutout_mask=cutout_mask, subject_mask=subject_mask)
        reference_views = build_reference_views(
            references, parse_poses(reference_poses, "reference_poses"), view_tokens.panel_size
        )
        sampler = ViewSampler(model, clip, vae, view_tokens, adaptive_mask, steps, cfg)
        return io.NodeOutput(
            sampler.sample_views(reference_views, parse_poses(poses, "poses"), mode == AUTOREGRESSIVE, seed)
        )


class Orbit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Views/Orbit",
            "Lists evenly spaced poses around an object, for Novel Views.",
            inputs=[
                build_int_input("views", 8, 1, MAX_POSE_COUNT, "How many poses."),
                io.Float.Input("sweep", default=360.0, min=-360.0, max=360.0, tooltip="The last one's azimuth."),
                io.Float.Input(
                    "elevation", default=0.0, min=-90.0, max=90.0, tooltip="As `reference_poses` counts it."
                ),
                io.Float.Input("distance", default=0.0, min=-1e3, max=1e3, tooltip="As `reference_poses` counts it."),
            ],
            outputs=[io.String.Output(display_name="poses")],
        )

    @classmethod
    def execute(cls, views: int, sweep: float, elevation: float, distance: float) -> io.NodeOutput:
        return io.NodeOutput(format_poses(generate_orbit(views, sweep, elevation, distance)))
