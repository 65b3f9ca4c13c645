"""Downscaled proxies of frames, and Kanade-Lucas-Tomasi (KLT) point tracking between them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...core.conversion import to_grayscale
from ...core.filters import apply_normalized_convolution
from ...core.geometry import Size, get_size, scale_size
from ...core.opencv import cv2
from ...core.resize import resize_image
from ...core.transforms import get_resize_matrix, transform_points
from ...core.types import Array, BoolMask

WINDOW_SIZE = 11  # proxy pixels; the side of a tracked patch
MAX_CORNER_COUNT = 160
ILLUMINATION_KERNEL_SIZE = 31  # proxy pixels; wider changes of brightness are illumination, and not texture
MIN_TEXTURE_LEVEL = 4  # 8-bit levels; weaker texture may be noise


@dataclass(frozen=True, eq=False)
class ProxyFrame:
    """A downscaled copy of an image of `full_size`. Points and homographies are in pixels of the full image."""

    rgb: Array
    valid_mask: BoolMask
    full_size: Size

    @property
    def size(self) -> Size:
        return get_size(self.valid_mask)

    @property
    def proxy_scale(self) -> float:
        return self.full_size.width / self.size.width

    @cached_property
    def full_to_proxy(self) -> Array:
        return get_resize_matrix(self.full_size, self.size)

    @cached_property
    def proxy_to_full(self) -> Array:
        return get_resize_matrix(self.size, self.full_size)

    @cached_property
    def texture(self) -> Array:
        """Weber contrast as uint8 about 128, which is invariant to exposure. It is 128 at invalid pixels."""
        gray, weight = to_grayscale(self.rgb), self.valid_mask.astype(np.float32)
        mean = apply_normalized_convolution(
            gray, weight, ILLUMINATION_KERNEL_SIZE, blur=blur_at_half_size, epsilon=1e-4
        )
        mean = resize_image(mean, self.size)
        return cv2.add(cv2.divide((gray - mean) * weight, np.abs(mean) + 0.1, scale=127.5), 127.5, dtype=cv2.CV_8U)

    @cached_property
    def contrast(self) -> Array:
        return cv2.blur(cv2.absdiff(self.texture, np.full_like(self.texture, 128)), (WINDOW_SIZE, WINDOW_SIZE))

    @cached_property
    def trackable_mask(self) -> Array:
        """uint8; 1 where a patch is entirely valid and inside the image. `erode_mask` would ignore the border."""
        kernel = np.ones((WINDOW_SIZE, WINDOW_SIZE), np.uint8)
        return cv2.erode(self.valid_mask.view(np.uint8), kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))

    def is_trackable(self, points: Array) -> BoolMask:
        return sample_nearest(self.trackable_mask, transform_points(self.full_to_proxy, points)) > 0

    def is_valid_at(self, proxy_points: Array) -> BoolMask:
        """Whether bilinear samples at [H, W, 2] `proxy_points`, in proxy pixels, read only valid pixels."""
        return cv2.remap(self.valid_mask * np.uint8(255), proxy_points, None, cv2.INTER_LINEAR) > 250

    def warp_to_proxy(self, homography: Array, target: "ProxyFrame") -> "ProxyFrame":
        """Warp this proxy onto `target`, invalid beyond its border. `homography` maps that image to this one."""
        matrix = self.full_to_proxy @ homography @ target.proxy_to_full
        rgb, validity = (
            cv2.warpPerspective(image, matrix, target.size[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
            for image in (self.rgb, self.valid_mask * np.uint8(255))
        )
        return ProxyFrame(rgb, validity > 250, target.full_size)


def blur_at_half_size(image: Array, kernel_size: float) -> Array:
    """Return `image` at half size, box-filtered over `kernel_size` of its original pixels."""
    return cv2.blur(resize_image(image, scale_size(get_size(image), 0.5)), (int(kernel_size // 2),) * 2)


def sample_nearest(image: Array, points: Array) -> Array:
    x, y = np.rint(points).astype(int).T
    return image.reshape(-1, *image.shape[2:])[np.ravel_multi_index((y, x), image.shape[:2], "clip")]


def detect_new_corners(proxy: ProxyFrame, points: Array) -> Array:
    """Return Shi-Tomasi corners, evenly spaced between existing [N, 2] `points`, up to `MAX_CORNER_COUNT` in all."""
    if (max_count := MAX_CORNER_COUNT - len(points)) <= 0:
        return points[:0]
    min_distance = round(0.6 * (proxy.valid_mask.sum() / MAX_CORNER_COUNT) ** 0.5) + 2
    mask = proxy.trackable_mask * (proxy.contrast >= MIN_TEXTURE_LEVEL / 2)
    for x, y in np.rint(transform_points(proxy.full_to_proxy, points)).astype(int).tolist():
        cv2.circle(mask, (x, y), min_distance, (0,), -1)
    corners = cv2.goodFeaturesToTrack(proxy.texture, max_count, 0.003, min_distance, mask=mask, blockSize=5)
    return points[:0] if corners is None else transform_points(proxy.proxy_to_full, corners[:, 0])


def track_points(
    source: ProxyFrame, target: ProxyFrame, points: Array, initial_homography: Array, max_level: int = 3
) -> tuple[Array, BoolMask]:
    """Track [N, 2] `points` from `source` to `target` by pyramidal Lucas-Kanade. Return them, and which succeeded."""
    if len(points) == 0:
        return points, np.zeros(0, bool)
    starts = transform_points(source.full_to_proxy, points)
    ends, status, errors = cv2.calcOpticalFlowPyrLK(
        source.texture,
        target.texture,
        starts,
        transform_points(target.full_to_proxy @ initial_homography, points),
        winSize=(WINDOW_SIZE, WINDOW_SIZE),
        maxLevel=max_level,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.02),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    errors[status == 0] = np.inf  # OpenCV leaves these uninitialized
    is_similar = errors.ravel() < 0.5 * sample_nearest(source.contrast, starts) + 1
    tracked = transform_points(target.proxy_to_full, ends)
    return tracked, is_similar & target.is_trackable(tracked)


def has_same_texture(proxy_a: ProxyFrame, proxy_b: ProxyFrame) -> bool:
    """Whether the mean absolute difference of two aligned textures is small against their contrast.

    Unlike `compute_texture_similarity`, this is one global test, and two flat images pass it.
    """
    overlap_mask = (proxy_a.valid_mask & proxy_b.valid_mask).view(np.uint8)
    difference, *contrasts = (
        cv2.mean(image, overlap_mask)[0]
        for image in (cv2.absdiff(proxy_a.texture, proxy_b.texture), proxy_a.contrast, proxy_b.contrast)
    )
    return bool(overlap_mask.any()) and difference < 0.4 * (sum(contrasts) + MIN_TEXTURE_LEVEL)
