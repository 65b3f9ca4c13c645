"""Evaluating the network on a subset of steps, and linearly extrapolating its x0 prediction on the others.

The sampler still takes every step. Only the network's output is used, so the method is architecture-independent,
and a skipped step also skips its ControlNets.
"""

from collections import defaultdict, deque

import numpy as np
import torch
from comfy.patcher_extension import WrapperExecutor

from ...families.conditioning import Extras, Options

MAX_STEPS_WITHOUT_FORECAST = 10
EVALUATED_STEP_FRACTION = 0.26
MIN_EVALUATIONS, MIN_FLOW_EVALUATIONS = 8, 10
GUIDANCE_INTERVAL = 3  # evaluations per evaluation of the negative prompt
SIGMA_EPSILON = 2e-5  # rounding error of a sampler that recomputes a step's sigma


def compute_forecast_times(sigmas: list[float], is_flow: bool) -> list[float]:
    """Map `sigmas` to times in [0, 1] along which predictions change at a roughly constant rate.

    If `is_flow`, the time averages step fraction and sigma, since a flow model's last steps are by far its largest.
    """
    step_fractions = np.linspace(0, 1, len(sigmas))
    return list((step_fractions + 1 - np.divide(sigmas, sigmas[0])) / 2 if is_flow else step_fractions)


def select_evaluated_steps(times: list[float], is_flow: bool) -> list[int]:
    """Return step indices 0 and 1, which extrapolation requires, and further indices spaced evenly along `times`."""
    step_count = len(times) - 1
    evaluation_count, first_step, last_step = round(EVALUATED_STEP_FRACTION * step_count), 1, step_count - 1
    if is_flow:
        evaluation_count, first_step = max(evaluation_count, MIN_FLOW_EVALUATIONS), 0
    elif evaluation_count <= MIN_EVALUATIONS:  # skip the last step, which changes a diffusion model's result little
        evaluation_count, first_step, last_step = MIN_EVALUATIONS, 0, step_count - 2
    target_times = np.linspace(times[first_step], times[last_step], evaluation_count - 1)
    return sorted({0, 1, *(int(np.abs(np.subtract(times, time)).argmin()) for time in target_times)})


class LinearExtrapolator:
    """Linear extrapolation from the two most recent (time, value) points."""

    def __init__(self) -> None:
        self.points: deque[tuple[float, torch.Tensor]] = deque(maxlen=2)

    def add_point(self, time: float, value: torch.Tensor) -> None:
        if self.points and self.points[-1][0] == time:
            self.points.pop()
        self.points.append((time, value.clone()))

    def extrapolate_to(self, time: float) -> torch.Tensor:
        (first_time, first_value), (last_time, last_value) = self.points[0], self.points[-1]
        return torch.lerp(
            last_value, first_value, (last_time - time) / (last_time - first_time) if last_time != first_time else 0.0
        )


class Forecaster:
    """State and wrappers of one sampling run, which either evaluate the network or forecast its output at each step."""

    def __init__(self, sigmas: list[float], is_flow: bool, guidance_interval: int):
        self.sigmas, self.times = sigmas, compute_forecast_times(sigmas, is_flow)
        self.is_flow, self.guidance_interval = is_flow, guidance_interval
        self.restart_run()

    def restart_run(self, is_exact: bool = False) -> None:
        """Return to the first step. If `is_exact`, every later call is evaluated."""
        self.is_exact = is_exact
        self.pending_times = [self.times[step] for step in select_evaluated_steps(self.times, self.is_flow)]
        self.time, self.last_evaluation_time, self.evaluation_count, self.call_index = 0.0, 0.0, 0, 0
        self.is_evaluated_step = self.is_guided_step = True
        self.positive: list[Extras] | None = None
        # Keyed by (call index, primary conditioning index, conditioning index): a patch such as PAG makes several calls
        # per step. The primary conditioning stores its prediction; the others store their slower-varying delta from it.
        self.extrapolators: defaultdict[tuple[int, int, int], LinearExtrapolator] = defaultdict(LinearExtrapolator)

    def predict_noise(
        self, executor: WrapperExecutor, x: torch.Tensor, sigma: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        """Wrap PREDICT_NOISE to decide which conditionings to evaluate at `sigma`, which may lie between two steps."""
        self.time, self.call_index = float(np.interp(-float(sigma[0]), np.negative(self.sigmas), self.times)), 0
        self.positive = executor.class_obj.conds.get("positive")
        due_times = [time for time in self.pending_times if time <= self.time + SIGMA_EPSILON]
        self.is_evaluated_step = bool(due_times)
        if self.is_evaluated_step:
            self.pending_times = self.pending_times[len(due_times) :]
            self.is_guided_step = self.evaluation_count % self.guidance_interval == 0
            self.last_evaluation_time, self.evaluation_count = self.time, self.evaluation_count + 1
        return executor(x, sigma, *args, **kwargs)

    def evaluate_conditionings(
        self,
        executor: WrapperExecutor,
        network: object,
        conds: list[list[Extras] | None],
        x: torch.Tensor,
        sigma: torch.Tensor,
        options: Options,
    ) -> list[torch.Tensor]:
        """Wrap CALC_COND_BATCH to return an evaluated or forecast x0 prediction for each of `conds`."""
        active_indices = [index for index, cond in enumerate(conds) if cond is not None]
        # Extrapolation is invalid after a restarting or adaptive sampler returns to an earlier time.
        if self.is_exact or self.time < self.last_evaluation_time - SIGMA_EPSILON or not active_indices:
            return executor(network, conds, x, sigma, options)
        call_index, self.call_index = self.call_index, self.call_index + 1
        # DualCFGGuider passes the positive conditioning last.
        primary_index = next((index for index in active_indices if conds[index] is self.positive), active_indices[0])
        deltas = {index: self.extrapolators[call_index, primary_index, index] for index in active_indices}
        primary = deltas.pop(primary_index)
        delta_scale = min(float(sigma[0]), 1.0)  # a prompt's effect decreases with the remaining noise

        if (self.is_evaluated_step and self.is_guided_step) or not all(
            extrapolator.points for extrapolator in (primary, *deltas.values())
        ):
            outputs = executor(network, conds, x, sigma, options)
            primary.add_point(self.time, outputs[primary_index])
            for index, delta in deltas.items():
                delta.add_point(self.time, (outputs[index] - outputs[primary_index]) / delta_scale)
            return outputs

        if self.is_evaluated_step:
            primary_only = [cond if index == primary_index else None for index, cond in enumerate(conds)]
            primary.add_point(self.time, executor(network, primary_only, x, sigma, options)[primary_index])
        forecasts = {primary_index: primary.extrapolate_to(self.time)}
        forecasts |= {
            index: forecasts[primary_index] + delta_scale * delta.extrapolate_to(self.time)
            for index, delta in deltas.items()
        }
        return [forecasts.get(index, torch.zeros_like(x)) for index in range(len(conds))]
