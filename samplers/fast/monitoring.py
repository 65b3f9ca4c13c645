"""Masked-token sampling's check of its own error on the loaded weights."""

import logging
from dataclasses import dataclass, field

# Both are RMS velocity errors over the masked tokens. A flow model's latents have unit variance.
MAX_DRIFT = 0.7  # of a cache that is one bin old; the trained miniatures drift by 0.2 to 0.6
MAX_PACKING_ERROR = 0.03  # of a fresh cache; allows for half-precision rounding


class ExcessiveDriftError(Exception):
    """Ends an attempt whose cached passes were too inaccurate."""

    def __init__(self, drift: float):
        super().__init__(f"The KV cache drifted by {drift:.3f}, and the limit is {MAX_DRIFT}.")
        self.excess_factor = drift / MAX_DRIFT


@dataclass(eq=False)
class RunMonitor:
    """The pass counts of one run, including abandoned attempts, and the drifts of its current attempt."""

    full_pass_count: int = 0
    packed_pass_count: int = 0
    drifts: list[float] = field(default_factory=list)

    def record_drift(self, drift: float) -> None:
        if drift > MAX_DRIFT:
            self.drifts.clear()
            raise ExcessiveDriftError(drift)
        self.drifts.append(drift)

    def log_summary(self) -> None:
        drift = f"at most {max(self.drifts):.3f} (limit {MAX_DRIFT})" if self.drifts else "not measured"
        logging.info(
            "Fast sampling made %d full passes and %d over the masked tokens. The KV cache's drift was %s.",
            self.full_pass_count,
            self.packed_pass_count,
            drift,
        )
