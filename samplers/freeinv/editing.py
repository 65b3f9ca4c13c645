"""Denoising of an inversion under a new prompt, alongside a source branch that follows the recorded trajectory."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ...families.conditioning import H3_REFERENCES_KEY, REFERENCE_LATENTS_KEY, Conditioning, Latent
from .edit_region import (
    compute_edit_region,
    compute_peak,
    measure_disagreement,
    measure_subject_visibility,
    predict_clean_latent,
)
from .editors import MasaCtrl, PlugAndPlay, PromptToPrompt, ValueInjection
from .guided_filter import estimate_filter_strength, filter_change_by_source
from .injection import Editor
from .inversion import Inversion
from .inversion_cache import is_deep_equal
from .latent_flow import LatentFlow
from .latent_masks import resize_mask_to_latent
from .previews import create_preview_renderer
from .prompt_alignment import get_color_only_flag
from .runner import run_solver
from .tokenflow import TokenFlow
from .velocity_model import VelocityModel, compute_chunk_size, get_identity_branches

EDITORS: dict[str, type[Editor]] = {
    "plug_and_play": PlugAndPlay,
    "prompt_to_prompt": PromptToPrompt,
    "masactrl": MasaCtrl,
    "tokenflow": TokenFlow,
    "value_injection": ValueInjection,
    "none": Editor,
}
# The conditioning that each branch uses in each CFG role.
SOURCE_PROMPT_NAMES = {"positive": "source", "negative": "source_negative"}
EDIT_PROMPT_NAMES = {"positive": "positive", "negative": "negative"}
MAX_CORRECTED_DISAGREEMENT = 0.1  # in latent units; a latent's standard deviation is about 1
# The noise levels at which the clean source is probed, as fractions of the inversion's steps.
APPEARANCE_PROBE_STEP_FRACTION = 0.7
SUBJECT_PROBE_STEP_FRACTION = 0.9
MIN_SUBJECT_VISIBILITY = 0.2  # relative to the video's maximum; a frame below it is not edited
SHARED_CONDITIONING_KEYS = ("control", "concat_latent_image", "concat_mask", REFERENCE_LATENTS_KEY, H3_REFERENCES_KEY)


@dataclass(frozen=True, eq=False)
class EditRequest:
    """The inputs of FreeInv KSampler."""

    model: ModelPatcher
    inversion: Inversion
    positive: Conditioning
    negative: Conditioning
    cfg: float
    editor: str
    preserve: float
    mask: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class PreservationWeights:
    """Weights in [0, 1] that constrain an edit to its source. All but `region` have one value per frame."""

    region: torch.Tensor  # per latent pixel; 0 selects the recorded trajectory
    correction_weight: torch.Tensor  # of the source branch's reconstruction error, which is subtracted from the edit
    guided_filter_strength: torch.Tensor  # 1 restricts the change to the source's edges
    subject_visibility: torch.Tensor | None = None  # relative to the video's maximum; None for still images


def sample_edit(request: EditRequest) -> tuple[Latent, torch.Tensor, bool]:
    """Return (edited latent, edit region [frames, H, W], whether Paste Edit should treat the edit as a recolor)."""
    inversion, model = request.inversion, request.model.clone()
    inversion.validate_model(model)
    editor = EDITORS[request.editor](model, inversion.source, request.positive)
    if editor.injection_end:
        model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "easel_edit", reserve_feature_memory)
    weights = compute_preservation_weights(request, editor.is_batch_video)
    prompts = {
        "positive": request.positive,
        "negative": request.negative,
        "source": inversion.source,
        "source_negative": build_source_negative(request),
    }
    source = inversion.trajectory[0]
    solve = partial(denoise_with_source_branch, inversion=inversion, editor=editor, weights=weights)
    preview = create_preview_renderer(model, inversion.vae, source)
    try:
        result = run_solver(model, prompts, request.cfg, source, inversion.sigmas, solve, preview=preview)
    finally:
        editor.clear_cache()  # ComfyUI references the patched model, and so the editor, while the model is loaded
    region, mask = weights.region, get_latent_mask(request)
    if editor.is_batch_video and weights.subject_visibility is not None and not region.flatten(1).any(1).all():
        # The model may not recognize a subject that the frame border crops, so optical flow propagates the edit there.
        changes, region = LatentFlow(source).propagate_edit(result - source, region, weights.subject_visibility)
        editable_mask = 1 if mask is None else mask > 0
        result, region = source + changes * editable_mask, region * editable_mask
    # Paste Edit would extend a recolored object beyond a mask, and would segment it differently in each frame.
    can_recolor = request.preserve == 1 and mask is None and not is_video(source, editor.is_batch_video)
    is_recolor = can_recolor and bool(get_color_only_flag(request.positive))
    return {"samples": model.get_model_object("process_latent_out")(result)}, region.flatten(0, -3), is_recolor


def is_video(latent: torch.Tensor, is_batch_video: bool) -> bool:
    return is_batch_video or latent.shape[2:-2].numel() > 1


def get_latent_mask(request: EditRequest) -> torch.Tensor | None:
    """Return `request.mask`, or else the inverted latent's noise mask, at the latent's resolution."""
    mask = request.inversion.noise_mask if request.mask is None else request.mask
    return resize_mask_to_latent(mask, request.inversion.trajectory[0])


def compute_preservation_weights(request: EditRequest, is_batch_video: bool) -> PreservationWeights:
    """Probe the model with both prompts, and derive the weights from the difference between its predictions.

    The correction weight rises from 0 to `request.preserve` as the peak disagreement falls from
    `MAX_CORRECTED_DISAGREEMENT` to 0, so the result converges to the source as the prompts converge.
    """
    latent, mask = request.inversion.trajectory[0], get_latent_mask(request)
    mask = torch.ones_like(latent[:1, :1]) if mask is None else mask
    if not request.preserve:
        return PreservationWeights(mask, torch.zeros(len(latent)), torch.zeros(()))
    disagreement = measure_disagreement(request.model, request.inversion, request.positive) * (mask > 0)
    peak = compute_peak(disagreement, is_batch_video)
    correction_weight = 1 - (peak.flatten() / MAX_CORRECTED_DISAGREEMENT).clamp(max=1).square()
    region = mask * compute_edit_region(disagreement, peak, request.preserve)
    predict_latent = partial(predict_clean_latent, request.model, request.inversion)
    visibility = None
    if is_video(latent, is_batch_video):
        source_prediction = predict_latent(request.inversion.source, SUBJECT_PROBE_STEP_FRACTION)
        visibility = measure_subject_visibility(source_prediction, latent, region)
        visibility = (visibility / compute_peak(visibility, is_batch_video)).nan_to_num(1.0)
        region = region * (visibility >= request.preserve * MIN_SUBJECT_VISIBILITY)
    # The text comparison takes precedence, because the probe misses a shape change that accompanies a color change.
    if (is_color_only := get_color_only_flag(request.positive)) is None:
        edited_prediction = predict_latent(request.positive, APPEARANCE_PROBE_STEP_FRACTION)
        change = edited_prediction - predict_latent(request.inversion.source, APPEARANCE_PROBE_STEP_FRACTION)
        filter_strength = average_over_video(estimate_filter_strength(change, latent, region), region, is_batch_video)
    else:
        filter_strength = torch.full_like(latent[:, :1, ..., :1, :1], is_color_only)
    return PreservationWeights(
        region, request.preserve * correction_weight, request.preserve * filter_strength, visibility
    )


def average_over_video(values: torch.Tensor, region: torch.Tensor, is_batch_video: bool) -> torch.Tensor:
    """Replace per-frame `values` by their mean over each video, weighted by `region`'s area, to prevent flicker."""
    axes = tuple(range(0 if is_batch_video else 1, region.ndim))
    mean = (values * region).sum(axes, keepdim=True) / region.sum(axes, keepdim=True)
    return mean.nan_to_num(0.0).expand_as(values)


def reserve_feature_memory(
    executor: WrapperExecutor, model: object, shape: torch.Size, *args: object, **kwargs: object
) -> object:
    """Double the batch size in `shape`, by which ComfyUI reserves memory, to allow for the editor's feature cache."""
    return executor(model, (2 * shape[0], *shape[1:]), *args, **kwargs)


def build_source_negative(request: EditRequest) -> Conditioning:
    """Return `request.negative`, with the source's value for each of `SHARED_CONDITIONING_KEYS` that `positive` shares.

    Otherwise only one of the source branch's prompts would have that input, and CFG would amplify the difference.
    """
    source_extras, positive_extras = request.inversion.source[0][1], request.positive[0][1]
    negative = []
    for prompt, extras in request.negative:
        shared_keys = [
            key for key in SHARED_CONDITIONING_KEYS if is_deep_equal(extras.get(key), positive_extras.get(key))
        ]
        unshared = {key: value for key, value in extras.items() if key not in shared_keys}
        negative.append((prompt, unshared | {key: source_extras[key] for key in shared_keys if key in source_extras}))
    return negative


def denoise_with_source_branch(
    velocity_model: VelocityModel, inversion: Inversion, editor: Editor, weights: PreservationWeights
) -> torch.Tensor:
    """Denoise `inversion` by Euler steps, with `editor` injecting source features and `weights` constraining the edit.

    Both branches use the same CFG, patches and editor, so a `correction_weight` of 1 leaves only their difference.
    """
    trajectory, sigmas = inversion.trajectory, inversion.sigmas
    x, step_count = trajectory[-1], len(sigmas) - 1
    correction_weight = weights.correction_weight.view(-1, *[1] * (x.ndim - 1))
    editor.register_prompts(velocity_model.conds)
    unedited_frames = {frame for frame, region in enumerate(weights.region) if not region.any()}
    flow = LatentFlow(trajectory[0], unedited_frames) if editor.flow_smoothing_end else None
    for step, (high_sigma, low_sigma) in enumerate(pairwise(reversed(sigmas))):
        source, next_source = trajectory[-1 - step], trajectory[-2 - step]
        velocity, source_velocity = torch.empty_like(x), torch.zeros_like(x)
        for frames in editor.iterate_chunks(step, step_count, len(x), compute_chunk_size(x)):
            # New content needs a fixed orientation, and features from a transformed latent would be misaligned.
            branches = (
                get_identity_branches(x)
                if editor.injection_end
                else inversion.solver_options.draw_step_branches(high_sigma, x, frames)
            )
            if editor.progress < editor.injection_end or correction_weight[frames].any():
                editor.begin_source_pass()
                source_velocity[frames] = velocity_model.predict_velocity(
                    source, high_sigma, frames, branches, SOURCE_PROMPT_NAMES
                )
            editor.begin_edit_pass()
            velocity[frames] = velocity_model.predict_velocity(x, high_sigma, frames, branches, EDIT_PROMPT_NAMES)
        velocity_model.report_progress(step, step_count, x, high_sigma, velocity)
        uncorrected = x + (low_sigma - high_sigma) * velocity
        reconstructed_source = source + (low_sigma - high_sigma) * source_velocity
        x = torch.lerp(uncorrected, next_source + (uncorrected - reconstructed_source), correction_weight)
        if flow is not None and editor.progress < editor.flow_smoothing_end:
            x = next_source + flow.smooth_along_flow(x - next_source)
        step_mask = velocity_model.compute_step_mask(high_sigma, weights.region, sigmas)
        x = torch.lerp(next_source, x, step_mask)
        if weights.guided_filter_strength.any():
            change = filter_change_by_source(x - next_source, trajectory[0], weights.guided_filter_strength)
            x = next_source + change * (step_mask > 0)
    return x
