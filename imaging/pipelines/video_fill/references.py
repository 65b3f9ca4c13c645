"""Registering a clean plate or a painted frame to the shots of a video."""

from collections.abc import Sequence

from ...core.geometry import Box, scale_size
from ...core.masked_image import MaskedImage, crop_masked_image
from ...core.transforms import get_resize_matrix
from ...registration.affine import compute_corner_displacement
from ...registration.features import FeatureMatcher
from ...registration.homography import compute_local_scales, fit_homography
from ...registration.homography_search import RELATIVE_INLIER_THRESHOLD
from .masked_video import MaskedVideo
from .proxy_frame import ProxyFrame
from .selection import choose_keyframes
from .sources import RegisteredImage, align_source
from .tracking import Shot

MIN_DISPLACEMENT_FRACTION = 0.25  # of the frame's width; the camera motion after which references are matched again


type RegisteredReferences = list[list[RegisteredImage]]  # for each reference, its registrations in one shot


def select_distinct_keyframes(video: MaskedVideo, shot: Shot, keyframe_indices: Sequence[int]) -> list[int]:
    """Return the first keyframe, and each that is displaced by `MIN_DISPLACEMENT_FRACTION` from the last selected."""
    selected = [keyframe_indices[0]]
    for index in keyframe_indices:
        homography = shot.chain_homographies(selected[-1], [index])[0]
        if compute_corner_displacement(homography, video.size) > MIN_DISPLACEMENT_FRACTION * video.size.width:
            selected.append(index)
    return selected


def register_reference(
    video: MaskedVideo, shot: Shot, index: int, frame: MaskedImage, reference: MaskedImage, matcher: FeatureMatcher
) -> RegisteredImage | None:
    """Fit a homography from `frame`, at `index`, to `reference` by SIFT matches, and verify it by tracking."""
    frame_box, frame_proxy = Box.from_size(video.size), video.build_proxy(index)
    fitted = fit_homography(
        matcher.match_images(frame, reference), frame_box, RELATIVE_INLIER_THRESHOLD * max(reference.size)
    )
    # A painted frame of a plain scene has no features to match, but coincides with the frame.
    for homography in (fitted, get_resize_matrix(video.size, reference.size)):
        if homography is not None:
            scale = compute_local_scales(homography[None], frame_box).item()
            size = scale_size(reference.size, min(1 / (scale * video.proxy_scale), 1))
            proxy = ProxyFrame(*crop_masked_image(reference, Box.from_size(reference.size), size), reference.size)
            registered = RegisteredImage(reference, proxy, index, homography)
            if align_source(registered, shot, index, frame_proxy):
                return registered
    return None


def register_references(
    video: MaskedVideo,
    shot: Shot,
    references: Sequence[MaskedImage],
    matcher: FeatureMatcher,
) -> RegisteredReferences:
    """Register each of `references` to the distinct keyframes of `shot`. Its registrations share one proxy."""
    results: RegisteredReferences = [[] for _ in references]
    for index in select_distinct_keyframes(video, shot, list(choose_keyframes(shot))) if references else []:
        frame = video.get_masked_image(index)
        for reference, registrations in zip(references, results, strict=True):
            if registered := register_reference(video, shot, index, frame, reference, matcher):
                registrations.append(registered._replace(proxy=registrations[0].proxy) if registrations else registered)
    return results
