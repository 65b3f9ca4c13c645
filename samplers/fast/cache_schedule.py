"""The sigmas at which masked-token sampling refreshes its KV cache."""

import math
from dataclasses import dataclass

import numpy as np
from comfy.model_patcher import ModelPatcher

from ...families.family import detect_family
from ...families.support import is_step_distilled
from .forecast import MAX_STEPS_WITHOUT_FORECAST

STEPS_PER_REFRESH = 7
MAX_INITIAL_REFRESH_COUNT = 3  # the cache ages with sigma, and more steps cover the same range


@dataclass(frozen=True)
class CacheRefreshSchedule:
    sigmas: list[float]  # the sampler's
    refresh_count: int
    is_fixed_grid: bool = False  # the model is distilled for `sigmas`, and is undefined between them

    @classmethod
    def for_model(cls, model: ModelPatcher, sigmas: list[float], reference_count: int) -> "CacheRefreshSchedule":
        """Return the initial schedule, with one full pass per `STEPS_PER_REFRESH` steps.

        It has one fewer if the text and the references never change, or above two references, which are largely
        redundant. A fixed grid gets at least two, so that its drift is measured.
        """
        network = model.get_model_object("diffusion_model")
        is_fixed_grid = is_step_distilled(model)
        count = min(math.ceil((len(sigmas) - 1) / STEPS_PER_REFRESH), MAX_INITIAL_REFRESH_COUNT)
        if detect_family(network).tokens.has_causal_prefix:
            return cls(sigmas, max(count - 1, 1))
        return cls(sigmas, max(min(count, 2), count - (reference_count > 2), 1 + is_fixed_grid), is_fixed_grid)

    @property
    def final_step_sigma(self) -> float:
        """The last step's sigma in a short run, where that step dominates the result, and otherwise 0."""
        return self.sigmas[-2] if len(self.sigmas) - 1 <= MAX_STEPS_WITHOUT_FORECAST else 0

    def find_refresh_sigma(self, sigma: float) -> float:
        """Return the sigma of the full pass whose cache serves a step at `sigma`."""
        binned_sigmas = self.sigmas[:-1] if self.final_step_sigma else self.sigmas
        refresh_sigma = find_nearest_sigma(compute_refresh_sigmas(binned_sigmas, self.refresh_count), sigma)
        return find_nearest_sigma(self.sigmas[:-1], refresh_sigma) if self.is_fixed_grid else refresh_sigma


def find_nearest_sigma(candidates: list[float], sigma: float) -> float:
    return min(candidates, key=lambda candidate: abs(candidate - sigma))


def compute_refresh_sigmas(sigmas: list[float], bin_count: int) -> list[float]:
    """Split descending `sigmas` into `bin_count` equal-width bins, and return each non-empty bin's weighted mean.

    A step's weight is the square root of its size, since larger steps contribute more error.
    """
    step_sigmas, weights = np.array(sigmas[:-1]), np.sqrt(1e-9 - np.diff(sigmas))
    bins = np.digitize(step_sigmas, np.linspace(step_sigmas.min(), step_sigmas.max(), bin_count + 1)[1:-1])
    return [float(np.average(step_sigmas[bins == index], weights=weights[bins == index])) for index in np.unique(bins)]
