"""Rendering windows from the plates of one shot. A plate is built on first use, and freed after its last frame."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...core.geometry import Box
from ...core.opencv import cv2
from ...core.types import Array
from .consensus import UNOBSERVED_UNCERTAINTY
from .keyframes import Keyframe, RegionIndex
from .masked_video import MaskedVideo
from .plate_synthesis import complete_plate
from .plates import Plate, warp_plate
from .references import RegisteredReferences
from .selection import MAX_SPACING, choose_keyframes, select_distant_frames
from .tracking import Shot
from .windows import Window


@dataclass(eq=False)
class KeyframePlates:
    keyframe: Keyframe
    weights: dict[int, float]  # by frame index
    projections: dict[Box, tuple[Plate, dict[int, Array]]] = field(default_factory=dict)

    @cached_property
    def groups(self) -> dict[Box, list[RegionIndex]]:
        return self.keyframe.group_regions(list(self.weights))


class PlateRenderer:
    """Frames must be requested in ascending order."""

    def __init__(self, video: MaskedVideo, shot: Shot, references: RegisteredReferences) -> None:
        self.video, self.shot, self.references = video, shot, references
        self.frame_weights = choose_keyframes(shot)
        self.keyframe_indices: dict[int, list[int]] = {index: [] for index in shot.span}
        for keyframe_index, weights in self.frame_weights.items():
            for index in weights:
                self.keyframe_indices[index].append(keyframe_index)
        self.active: dict[int, KeyframePlates] = {}
        self.recent_plates: list[tuple[int, Plate]] = []  # those with synthesized pixels, and their keyframes' indices

    @cached_property
    def distant_frames(self) -> dict[int, set[int]]:
        return select_distant_frames(self.video, self.shot, list(self.frame_weights))

    def activate_keyframes(self, index: int) -> None:
        """Keep the keyframes of frame `index` only."""
        self.active = {
            key: self.active.get(key)
            or KeyframePlates(
                Keyframe(self.video, self.shot, key, self.distant_frames[key], self.references), self.frame_weights[key]
            )
            for key in self.keyframe_indices[index]
        }

    def add_synthesis(self, keyframe: Keyframe, plate: Plate) -> None:
        """Complete a new `plate` of `keyframe`, from the plates of recent keyframes where they reach."""
        if plate.uncertainty.max() <= UNOBSERVED_UNCERTAINTY - 1:
            return
        self.recent_plates = [pair for pair in self.recent_plates if pair[0] >= keyframe.frame_index - 2 * MAX_SPACING]
        earlier_plates = (
            (earlier, keyframe.fit_local_homography(plate.box, index)) for index, earlier in self.recent_plates[::-1]
        )
        complete_plate(plate, keyframe.initial_sources[0].masked_image, earlier_plates, self.video.reader.pixel_scale)
        self.recent_plates.append((keyframe.frame_index, plate))

    def get_projection(self, plates: KeyframePlates, region_index: RegionIndex) -> tuple[Plate, Array]:
        """Return the plate that covers a region, and the camera from the region's frame to the keyframe."""
        box, members = next((box, members) for box, members in plates.groups.items() if region_index in members)
        if box not in plates.projections:
            plates.projections[box] = plates.keyframe.build_projections(box, sorted({index for index, _ in members}))
            self.add_synthesis(plates.keyframe, plates.projections[box][0])
        plate, cameras = plates.projections[box]
        return plate, cameras[region_index[0]]

    def render_window(self, index: int, window: Window) -> tuple[Array, Array]:
        """Return RGB and uncertainty over `window` of frame `index`, from one plate or a crossfade of two."""
        self.activate_keyframes(index)
        rgb, uncertainty = np.zeros_like(window.pixels), np.zeros(window.box.size, np.float32)
        for plates in self.active.values():
            warped = warp_plate(*self.get_projection(plates, (index, window.region.box)), window.box)
            for total, values in zip((rgb, uncertainty), warped, strict=True):
                cv2.scaleAdd(values, plates.weights[index], total, total)
        return rgb, uncertainty
