"""TokenFlow (Geyer et al., arXiv 2307.10373): joint editing of keyframes, and token propagation to other frames."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import functional

from ...attention.intercept import AttentionCall
from ...families.conditioning import Conditioning
from ...imaging.core.batches import split_range
from .editors import PlugAndPlay
from .injection import FeatureInjection, FeatureKey

KEYFRAME_INTERVAL = 8  # frames
KEYFRAME_SHIFT_PER_STEP = 3  # frames; coprime to the interval, so every frame becomes a keyframe at some step
MAX_CHUNK_TOKEN_COUNT = 4096


@dataclass(frozen=True, eq=False)
class Keyframe:
    """One layer's self-attention tensors. They are stored on the CPU: for SDXL, both passes' keyframes total 7 GB."""

    frame_index: int
    key: torch.Tensor
    value: torch.Tensor
    output: torch.Tensor


class TokenFlow(PlugAndPlay):
    """Plug-and-Play for video.

    A keyframe attends to the first and the previous keyframe rather than to all, so time is linear and memory is
    constant in the frame count.
    """

    name = "TokenFlow"
    is_batch_video = True
    injection_end, flow_smoothing_end = 1.0, 0.85

    def __init__(self, model: ModelPatcher, source: Conditioning, positive: Conditioning):
        super().__init__(model, source, positive)
        self.frames, self.is_keyframe = range(0), False
        # The first keyframe and the latest two, by (is_source_pass, feature key).
        self.keyframes: dict[tuple[bool, FeatureKey], list[Keyframe]] = {}

    def iterate_chunks(self, step: int, step_count: int, frame_count: int, chunk_size: int) -> Iterator[range]:
        """Yield each keyframe, and then the frames between it and the previous keyframe."""
        self.progress, self.keyframes, pending_start = step / step_count, {}, 0
        first_keyframe_index = step * KEYFRAME_SHIFT_PER_STEP % KEYFRAME_INTERVAL % frame_count
        for keyframe_index in [*range(first_keyframe_index, frame_count, KEYFRAME_INTERVAL), frame_count]:
            if keyframe_index < frame_count:
                self.frames, self.is_keyframe = range(keyframe_index, keyframe_index + 1), True
                yield self.frames
            for frames in split_range(range(pending_start, keyframe_index), chunk_size):
                self.frames, self.is_keyframe = frames, False
                yield frames
            pending_start = keyframe_index + 1

    def clear_cache(self) -> None:
        super().clear_cache()
        self.keyframes = {}

    def compute_self_attention(self, call: AttentionCall, injection: FeatureInjection) -> torch.Tensor:
        """Compute extended attention for a keyframe, and propagate the keyframes' outputs for other frames."""
        keyframes = self.keyframes.setdefault((self.is_source_pass, injection.feature_key), [])
        if not self.is_keyframe:
            return self.propagate_keyframe_outputs(call, injection, keyframes)
        query, key = call.query, call.key
        if self.is_attention_injected(call):
            query, key = injection.exchange_feature((query, key))
        keyframes[1:-1] = []
        output = call.attend(
            query,
            torch.cat([key, *(keyframe.key.to(key) for keyframe in keyframes)], 1),
            torch.cat([call.value, *(keyframe.value.to(key) for keyframe in keyframes)], 1),
        )
        keyframes.append(Keyframe(self.frames[0], key.cpu(), call.value.cpu(), output.cpu()))
        return output

    def propagate_keyframe_outputs(
        self, call: AttentionCall, injection: FeatureInjection, keyframes: list[Keyframe]
    ) -> torch.Tensor:
        """Interpolate, by frame index, the outputs of each token's nearest neighbors in the adjacent `keyframes`."""
        adjacent = keyframes[-2:] if self.frames[0] < keyframes[-1].frame_index else keyframes[-1:]
        matches = injection.exchange_feature(
            [find_nearest_tokens(call, keyframe) for keyframe in adjacent] if self.is_source_pass else []
        )
        if not matches:  # the source pass has no corresponding prompt at this step
            return call.attend(call.query, call.key, call.value)
        outputs = [keyframe.output[0].to(call.value)[match] for keyframe, match in zip(adjacent, matches, strict=True)]
        if len(outputs) == 1:
            return outputs[0]
        previous_index, next_index = adjacent[0].frame_index, adjacent[1].frame_index
        weights = (torch.tensor(self.frames) - previous_index) / (next_index - previous_index)
        return torch.lerp(outputs[0], outputs[1], weights.to(outputs[0])[:, None, None])


def find_nearest_tokens(call: AttentionCall, keyframe: Keyframe) -> torch.Tensor:
    """Return each token's nearest neighbor [frames, tokens] in `keyframe`, by cosine similarity of keys and values."""
    keyframe_tokens = functional.normalize(torch.cat([keyframe.key[0], keyframe.value[0]], -1).to(call.key), dim=-1)
    tokens = torch.cat([call.key, call.value], -1).flatten(0, 1)
    indices = torch.cat([(chunk @ keyframe_tokens.T).argmax(1) for chunk in tokens.split(MAX_CHUNK_TOKEN_COUNT)])
    return indices.view(call.key.shape[:2])
