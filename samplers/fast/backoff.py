"""Restarting masked-token sampling with more full passes when its KV cache drifts too far."""

import logging
import math
from dataclasses import replace
from itertools import chain

from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider

from .cache_schedule import CacheRefreshSchedule
from .forecast import Forecaster
from .masked_token_sampling import MaskedTokenSampling
from .monitoring import ExcessiveDriftError

MAX_REFRESH_FRACTION = 0.8  # of the evaluated steps; above it, the cache saves nothing


def rewind_hooks(guider: CFGGuider) -> None:
    """Return the prompts' scheduled LoRAs to their first keyframe. During a run, keyframes only advance."""
    for extras in chain(*guider.conds.values()):
        if extras.get("hooks") is not None:
            extras["hooks"].reset()
    guider.model_patcher.clean_hooks()


def sample_with_backoff(
    sampling: MaskedTokenSampling,
    forecaster: Forecaster | None,
    schedule: CacheRefreshSchedule,
    executor: WrapperExecutor,
    guider: CFGGuider,
    *args: object,
) -> object:
    """Wrap SAMPLER_SAMPLE to restart with a finer `schedule` whenever the drift is excessive, and finally to be exact.

    Drift is known only after the cached passes have been used, so merely refreshing sooner would keep their error.
    """
    evaluation_count = len(schedule.sigmas) - 1 if forecaster is None else len(forecaster.pending_times)
    while True:
        is_cached = schedule.refresh_count <= MAX_REFRESH_FRACTION * evaluation_count
        if forecaster is not None:
            forecaster.restart_run(is_exact=not is_cached)
        try:
            samples = sampling.run_sampler(schedule if is_cached else None, executor, guider, *args)
        except ExcessiveDriftError as error:
            logging.info("%s Fast sampling restarts with more full passes.", error)
            rewind_hooks(guider)
            # Drift is roughly proportional to the width of a sigma bin.
            factor = min(max(error.excess_factor, 2), evaluation_count)
            schedule = replace(schedule, refresh_count=math.ceil(factor * schedule.refresh_count))
        else:
            sampling.monitor.log_summary()
            return samples
