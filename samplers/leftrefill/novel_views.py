"""LeftRefill's novel view synthesis: pose-conditioned generation of an object's views, one canvas at a time."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ...attention.intercept import AttentionHandler, intercept_attention
from ...embeddings.poses import NovelViewTokens
from ...families.compatibility import check_checkpoint
from ...families.conditioning import Conditioning
from ...families.family import LEFTREFILL_PRESET, UNET, detect_family
from ...families.inpainting import encode_inpainting
from ...families.schedule import compute_sigmas
from ...families.support import get_wrapping_hint
from ...imaging.core.progress import check_cancellation
from ...imaging.core.validation import validate_finite
from ...imaging.photometric.references import Reference
from ..seeded import SEED_MODULUS, ProgressCallback, create_progress_callbacks, sample_latent
from .panels import WHITE, composite_over_white, concatenate_panels, detect_foreground, letterbox_on_white
from .poses import Pose, select_view_chain
from .random_masks import generate_object_mask
from .view_cache import CacheEntries, ViewKVCache

MAX_REFERENCE_VIEWS = 4
DRAFT_STEP_COUNT = 5
MAX_POSE_EXTRAPOLATION_FACTOR = 1.25  # relative to the largest pose change in the tokens' training data


@dataclass(frozen=True, eq=False)
class PosedView:
    panel: torch.Tensor
    pose: Pose


@dataclass(eq=False)
class ViewSampler:
    model: ModelPatcher
    clip: CLIP
    vae: VAE
    tokens: NovelViewTokens
    adaptive_mask: bool
    steps: int
    cfg: float

    def __post_init__(self) -> None:
        self.negative = check_checkpoint(self.model, self.clip, self.vae)
        self.tokens.lora.check_applied(self.model)
        self.sigmas = compute_sigmas(self.model, LEFTREFILL_PRESET.scheduler, self.steps)

    def sample_views(
        self, references: Sequence[PosedView], poses: Sequence[Pose], is_autoregressive: bool, seed: int
    ) -> torch.Tensor:
        """Return one image per pose, [len(poses), S, S, 3]. View i uses `seed` + i and its nearest known views.

        The known views are `references` and, if `is_autoregressive`, the views generated so far.
        """
        known_views, cache = list(references), ViewKVCache()
        chains = self.plan_chains([view.pose for view in references], poses, is_autoregressive)
        progress_callbacks = create_progress_callbacks(self.model, len(self.sigmas) - 1, len(poses))
        # The KV cache is reused where a view's chain is the previous view's chain plus the previous view.
        reuses_cache = [
            False,
            *(
                next_chain == [*chain, view_index]
                for view_index, (chain, next_chain) in enumerate(pairwise(chains), len(known_views))
            ),
        ]
        for index, (pose, chain, progress) in enumerate(zip(poses, chains, progress_callbacks, strict=True)):
            chain_views = [known_views[chain_index] for chain_index in chain]
            cache_entries = (
                cache.extended_entries if reuses_cache[index] else self.prefill_cache(chain_views, seed + index)
            )
            cache = ViewKVCache(cache_entries, should_extend=any(reuses_cache[index + 1 : index + 2]))
            known_views.append(
                PosedView(self.sample_view(chain_views, cache, pose, (seed + index) % SEED_MODULUS, progress), pose)
            )
        return torch.stack([view.panel for view in known_views[len(references) :]])

    def plan_chains(
        self, reference_poses: Sequence[Pose], poses: Sequence[Pose], is_autoregressive: bool
    ) -> list[list[int]]:
        """Return the indices of the known views that condition each of `poses`, nearest last.

        Raise if a pose change exceeds `MAX_POSE_EXTRAPOLATION_FACTOR` times the largest one in training.
        """
        chains = []
        for index, pose in enumerate(poses):
            check_cancellation()
            known_poses = [*reference_poses, *poses[: index * is_autoregressive]]
            chains.append(select_view_chain(pose, known_poses, len(reference_poses), len(self.tokens.view_embeddings)))
            deltas = pose.compute_absolute_differences(known_poses[chains[-1][-1]])
            for component, delta, max_delta in zip(Pose._fields, deltas, self.tokens.max_pose_delta, strict=True):
                if delta > MAX_POSE_EXTRAPOLATION_FACTOR * max_delta + 1e-3:
                    raise ValueError(
                        f"Pose {index + 1} of `poses` differs from the nearest known view by {delta:g} in {component}, "
                        f"and `tokens` was trained on changes of up to {max_delta:g}. Move it closer to "
                        "`reference_poses`, or train on a wider range of poses."
                    )
        return chains

    def sample_view(
        self, chain: Sequence[PosedView], cache: ViewKVCache, pose: Pose, seed: int, progress: ProgressCallback
    ) -> torch.Tensor:
        """Generate the view at `pose` beside the last view of `chain`. `cache` supplies the earlier views."""
        model, left_panel = self.patch_attention(cache.attend_with_cache), chain[-1].panel
        prompt = self.tokens.encode_poses(
            self.clip, [pose.encode_relative_pose(chain[-1].pose)], first_view=len(chain) - 1
        )
        inpaint_mask = torch.ones(left_panel.shape[:2])

        def generate_panel(
            inpaint_mask: torch.Tensor, sigmas: torch.Tensor, progress: ProgressCallback | None
        ) -> torch.Tensor:
            canvas, mask = concatenate_panels(
                left_panel[None], torch.full_like(left_panel, WHITE)[None], inpaint_mask[None]
            )
            decoded = self.vae.decode(self.sample_latent(model, prompt, canvas, mask, sigmas, seed, progress))
            validate_finite(decoded, "the view")
            return composite_over_white(decoded[0, :, len(left_panel) :], inpaint_mask)

        if self.adaptive_mask:
            draft_mask = generate_object_mask(
                random.Random(seed),
                detect_foreground(
                    generate_panel(inpaint_mask, compute_sigmas(self.model, "simple", DRAFT_STEP_COUNT), None)
                ),
            )
            inpaint_mask = inpaint_mask if draft_mask is None else draft_mask
        return generate_panel(inpaint_mask, self.sigmas, progress)

    def prefill_cache(self, chain: Sequence[PosedView], seed: int) -> CacheEntries:
        """Return the attention keys and values of the canvases of `chain`, from one forward pass."""
        cache, panels = ViewKVCache(), torch.stack([view.panel for view in chain])
        if len(chain) == 1:
            return cache.entries
        prompts = self.tokens.encode_poses(
            self.clip, [right.pose.encode_relative_pose(left.pose) for left, right in pairwise(chain)]
        )
        canvases, masks = concatenate_panels(panels[:-1], panels[1:], torch.ones(panels[1:].shape[:-1]))
        # One step from pure noise suffices, since each canvas's right panel is the next canvas's left panel.
        model = self.patch_attention(partial(cache.record_views, view_count=len(canvases)))
        self.sample_latent(model, prompts, canvases, masks, self.sigmas[[0, -1]], seed ^ 1)
        return cache.entries

    def patch_attention(self, handler: AttentionHandler) -> ModelPatcher:
        model = self.model.clone()
        intercept_attention(model, "Novel Views", handler)
        return model

    def sample_latent(
        self,
        model: ModelPatcher,
        prompt: Conditioning,
        canvas: torch.Tensor,
        mask: torch.Tensor,
        sigmas: torch.Tensor,
        seed: int,
        progress: ProgressCallback | None = None,
    ) -> torch.Tensor:
        inpainting = encode_inpainting(model, self.vae, canvas, mask, denoise=1)
        prompts = inpainting.apply_to_prompts(prompt, self.negative)
        return sample_latent(
            model, prompts, inpainting.latent, sigmas, self.cfg, LEFTREFILL_PRESET.sampler_name, seed, progress
        )


def check_view_model(model: ModelPatcher) -> None:
    if detect_family(network := model.get_model_object("diffusion_model")) is not UNET:
        raise ValueError(
            f"Novel Views needs the SD1.5, SD2 or SDXL checkpoint that its tokens were trained on, and `model` is "
            f"{type(network).__name__}.{get_wrapping_hint(network)}"
        )


def flatten_reference(reference: Reference) -> torch.Tensor:
    alpha = None if reference.alpha is None else torch.from_numpy(reference.alpha)
    return composite_over_white(torch.from_numpy(reference.image), alpha)


def build_reference_views(references: Sequence[Reference], poses: Sequence[Pose], panel_size: int) -> list[PosedView]:
    """Letterbox each of `references` on a white square of `panel_size` pixels, and pair it with its pose."""
    if len(references) != len(poses) or len(references) > MAX_REFERENCE_VIEWS:
        raise ValueError(
            f"`reference` has {len(references)} images and `reference_poses` has {len(poses)} lines. "
            f"Give 1 to {MAX_REFERENCE_VIEWS} images, and one line per image."
        )
    return [
        PosedView(letterbox_on_white(flatten_reference(reference), panel_size), pose)
        for reference, pose in zip(references, poses, strict=True)
    ]
