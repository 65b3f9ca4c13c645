"""The frames and references from which a keyframe's plates are built, aligned to it in geometry and color."""

from typing import NamedTuple

import numpy as np

from ...core.masked_image import MaskedImage
from ...core.types import Array, BoolMask
from ...photometric.color_transform import fit_color_transform
from .proxy_frame import ProxyFrame, has_same_texture, track_points
from .tracking import Shot

MIN_TRACKED_FRACTION = 0.3  # of the trackable corners, unless the two textures already match


class SourceFrame(NamedTuple):
    masked_image: MaskedImage
    proxy: ProxyFrame  # warped onto the keyframe by `homography`
    homography: Array  # from the keyframe to `masked_image`
    color_transform: Array  # from its colors to the keyframe's
    points: Array  # the keyframe's corners, tracked into `proxy`
    is_tracked: BoolMask
    frame_distance: float  # from the keyframe; infinite for a reference


class RegisteredImage(NamedTuple):
    """A reference that is registered to one frame of a shot, or that frame itself."""

    masked_image: MaskedImage
    proxy: ProxyFrame
    frame_index: int
    homography: Array  # from that frame to `masked_image`


def align_source(
    image: RegisteredImage, shot: Shot, keyframe_index: int, keyframe: ProxyFrame, distance: float = np.inf
) -> SourceFrame | None:
    """Return `image` as a source, or None if it does not align to `keyframe`. A reference has no `distance` in frames.

    The alignment is verified by Lucas-Kanade tracking of the keyframe's corners into the warped proxy.
    """
    corners = shot.frames[keyframe_index].points
    homography = image.homography @ shot.chain_homographies(keyframe_index, [image.frame_index])[0]
    proxy = image.proxy.warp_to_proxy(homography, keyframe)
    points, is_tracked = track_points(keyframe, proxy, corners, np.eye(3))
    min_tracked_count = max(MIN_TRACKED_FRACTION * proxy.is_trackable(corners).sum(), 8)
    if is_tracked.sum() < min_tracked_count and not has_same_texture(keyframe, proxy):
        return None
    lattice, overlap_mask = np.s_[::8, ::8], proxy.valid_mask & keyframe.valid_mask
    color_transform = fit_color_transform(
        proxy.rgb[lattice], keyframe.rgb[lattice], overlap_mask[lattice], with_tone_curve=distance == np.inf
    )
    return SourceFrame(image.masked_image, proxy, homography, color_transform, points, is_tracked, distance)
