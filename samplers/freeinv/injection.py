"""Feature injection from the model's forward pass over the source into its pass over the edit.

Both passes run the same code. `FeatureInjection.exchange_feature` caches a feature in the source pass, and returns the
cached feature in the edit pass.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from uuid import UUID, uuid4

import torch
from comfy.model_patcher import ModelPatcher
from torch.utils._pytree import tree_map_only

from ...attention.intercept import AttentionCall
from ...families.conditioning import Conditioning, Extras, Options
from ...imaging.core.batches import split_range


@dataclass(frozen=True)
class FeatureKey:
    """Identifies corresponding features of the source and edit passes, however ComfyUI batches the prompts."""

    cond_or_uncond: int  # 0 is the positive prompt and 1 the negative
    area: tuple[int, ...]
    prompt_index: int  # among the combined prompts that have this area
    layer: Hashable
    call_index: int = 0  # of the model call within a step, because a patch such as PAG makes several


@dataclass(frozen=True, eq=False)
class FeatureInjection:
    """Access to `editor`'s feature cache for one prompt at one layer."""

    editor: "Editor"
    feature_key: FeatureKey
    extras: Extras
    device: torch.device  # with several GPUs, the cached feature may be on another device

    def exchange_feature[Feature](self, feature: Feature) -> Feature:
        """Cache `feature` in the source pass, and return the cached feature for `feature_key` in either pass.

        On a cache miss, fall back to another prompt with the same area, and then to `feature` itself.
        """
        cache = self.editor.feature_cache
        if self.editor.is_source_pass:
            cache[self.feature_key] = feature
        candidate_keys = (
            replace(self.feature_key, prompt_index=index)
            for index in (self.feature_key.prompt_index, *range(len(self.editor.prompts_by_uuid)))
        )
        source_feature = next((cache[key] for key in candidate_keys if key in cache), feature)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), source_feature)


class Editor:
    """One run's feature cache. This base class injects nothing; a subclass patches `model`, the run's private clone."""

    is_batch_video = False  # whether the batch is treated as the frames of one video
    injection_end = 0.0  # fraction of the steps during which the editor needs the source's features
    flow_smoothing_end = 0.0  # fraction of the steps during which the edit is averaged along the optical flow

    def __init__(self, model: ModelPatcher, source: Conditioning, positive: Conditioning):
        self.progress, self.is_source_pass = 0.0, False
        self.feature_cache: dict[FeatureKey, object] = {}
        self.call_counts: Counter[FeatureKey] = Counter()
        self.prompts_by_uuid: dict[UUID, tuple[tuple[int, ...], int, Extras]] = {}  # (area, prompt index, extras)

    def register_prompts(self, conds: dict[str, list[Extras]]) -> None:
        """Index `conds` under new UUIDs, because the prompts that ComfyUI adds for areas have duplicate ones."""
        for prompts in conds.values():
            areas = [tuple(extras.get("area", ())) for extras in prompts]
            for index, (area, extras) in enumerate(zip(areas, prompts, strict=True)):
                extras["uuid"] = uuid4()
                self.prompts_by_uuid[extras["uuid"]] = area, areas[:index].count(area), extras

    def iterate_chunks(self, step: int, step_count: int, frame_count: int, chunk_size: int) -> Iterator[range]:
        """Update `progress`, and yield the frame ranges of `step` in execution order."""
        self.progress = step / step_count
        yield from split_range(range(frame_count), chunk_size)

    def begin_source_pass(self) -> None:
        self.is_source_pass, self.feature_cache, self.call_counts = True, {}, Counter()

    def begin_edit_pass(self) -> None:
        self.is_source_pass, self.call_counts = False, Counter()

    def clear_cache(self) -> None:
        self.feature_cache, self.prompts_by_uuid = {}, {}

    def iterate_injections(self, options: Options, layer: Hashable) -> Iterator[FeatureInjection]:
        """Yield a `FeatureInjection` at `layer` for each prompt that ComfyUI has batched into this call."""
        for cond_or_uncond, uuid in zip(options["cond_or_uncond"], options["uuids"], strict=True):
            area, prompt_index, extras = self.prompts_by_uuid[uuid]
            key = FeatureKey(cond_or_uncond, area, prompt_index, layer)
            self.call_counts[key] += 1
            yield FeatureInjection(
                self, replace(key, call_index=self.call_counts[key]), extras, options["sigmas"].device
            )

    def wrap_per_prompt(
        self, handler: Callable[[AttentionCall, FeatureInjection], torch.Tensor]
    ) -> Callable[[AttentionCall], torch.Tensor]:
        """Return an attention handler that splits the batch by prompt and calls `handler` on each chunk."""

        def attend_per_prompt(call: AttentionCall) -> torch.Tensor:
            call.get_query_grid()  # raises if another patch has changed the token count
            injections = list(self.iterate_injections(call.options, (handler.__name__, call.layer_index)))
            chunks = zip(*(tokens.chunk(len(injections)) for tokens in (call.query, call.key, call.value)), strict=True)
            calls = (replace(call, query=query, key=key, value=value) for query, key, value in chunks)
            return torch.cat([handler(*pair) for pair in zip(calls, injections, strict=True)])

        return attend_per_prompt
