"""The training loop. A step depends only on the previous state, the seed and its index, so resuming is exact."""

import copy
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import comfy.model_management
import comfy.utils
import torch
from torch import distributed

from ..storage import FileFormat, TensorDict, get_tensor_group
from .plot import plot_losses

CHECKPOINT_FORMAT = FileFormat("checkpoint", "easel_checkpoint_version", 1)
CHECKPOINT_INTERVAL_SECONDS = 30
MAX_SAVE_TIME_FRACTION = 0.05  # of wall time, so that a large checkpoint is written less often
WARMUP_FRACTION = 0.05  # of all steps
# The last checkpoint that could not be written, for example to a full disk. Its run resumes from this copy.
UNSAVED_CHECKPOINTS: dict[Path, TensorDict] = {}

LossFunction = Callable[[torch.Generator], Iterable[torch.Tensor]]
"""Yields one step's loss terms, with the generator as its only randomness. Each graph is freed before the next."""


def get_world_size() -> int:
    """Return the number of data-parallel processes, which is 1 outside torchrun."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def get_rank() -> int:
    return distributed.get_rank() if get_world_size() > 1 else 0


def get_shard[Item](items: list[Item]) -> list[Item]:
    return items[get_rank() :: get_world_size()]


def gather_shards[Item](shard: list[Item]) -> list[Item]:
    """All-gather every process's `shard`, and restore the order of the list that `get_shard` split."""
    shards = [shard] * get_world_size()
    if len(shards) > 1:
        distributed.all_gather_object(shards, shard)
    return [shards[index % len(shards)][index // len(shards)] for index in range(sum(map(len, shards)))]


def can_resume(checkpoint_path: Path) -> bool:
    return checkpoint_path in UNSAVED_CHECKPOINTS or checkpoint_path.exists()


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, from which torch initializes layers, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(eq=False)
class TrainingRun:
    """AdamW with linear warmup and decay, resumed from `checkpoint_path` if it exists.

    Create the run and its `module` outside inference mode. Losses and gradients are summed across processes.
    """

    module: torch.nn.Module
    step_count: int
    learning_rate: float
    seed: int
    checkpoint_path: Path
    losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.module.parameters(), self.learning_rate, fused=True)
        if can_resume(self.checkpoint_path):
            self.load_checkpoint()
        self.resumed_step_count = len(self.losses)

    def format_report(self) -> str:
        status = (
            f"Resumed after step {self.resumed_step_count} of {self.step_count}."
            if self.resumed_step_count
            else "Began at step 1."
        )
        if self.checkpoint_path in UNSAVED_CHECKPOINTS:
            return f"{status} The checkpoint could not be written to {self.checkpoint_path}: is the disk full?"
        return f"{status} The checkpoint is {self.checkpoint_path}."

    def train(self, compute_losses: LossFunction) -> None:
        """Run the remaining steps. Save a checkpoint periodically, on cancellation and at the end."""
        progress, save_time = comfy.utils.ProgressBar(self.step_count), time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        try:
            while len(self.losses) < self.step_count:
                comfy.model_management.throw_exception_if_processing_interrupted()
                self.run_step(compute_losses)
                preview = None
                if (now := time.monotonic()) >= save_time:
                    self.save_checkpoint()
                    save_time = now + CHECKPOINT_INTERVAL_SECONDS + (time.monotonic() - now) / MAX_SAVE_TIME_FRACTION
                    preview = "PNG", plot_losses(self.losses), None
                progress.update_absolute(len(self.losses), preview=preview)
        except comfy.model_management.InterruptProcessingException:
            self.save_checkpoint()  # ComfyUI never interrupts an optimizer update, so the weights are consistent
            raise
        self.save_checkpoint()

    def run_step(self, compute_losses: LossFunction) -> None:
        step, total_loss = len(self.losses), 0.0
        self.optimizer.zero_grad()
        for loss in compute_losses(torch.Generator().manual_seed(hash((self.seed, step)))):
            loss.backward()
            total_loss += loss.item()
        if get_world_size() > 1:
            total_loss = self.all_reduce_step(total_loss)
        if not torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1.0).isfinite():
            raise ValueError(
                f"Training gave NaN or infinite gradients at step {step + 1} with "
                f"`learning_rate`={self.learning_rate:g}. Lower `learning_rate`; if the model overflows in half "
                "precision, start ComfyUI with --bf16-unet."
            )
        warmup, decay = (step + 1) / self.step_count / WARMUP_FRACTION, 1 - step / self.step_count
        self.optimizer.param_groups[0]["lr"] = self.learning_rate * min(warmup, decay)
        self.optimizer.step()
        self.losses.append(total_loss)

    def all_reduce_step(self, loss: float) -> float:
        """Sum the gradients across processes in place, and return the sum of their `loss` values."""
        gradients = [parameter.grad for parameter in self.module.parameters() if parameter.grad is not None]
        total_loss = gradients[0].new_tensor(loss)
        for handle in [distributed.all_reduce(tensor, async_op=True) for tensor in (total_loss, *gradients)]:
            handle.wait()
        return float(total_loss)

    def save_checkpoint(self) -> None:
        if get_rank() > 0:
            return
        tensors = {f"module.{name}": value for name, value in self.module.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            # The spelling "optimiser" is part of the file format.
            tensors |= {f"optimiser.{index}.{name}": value for name, value in moments.items()}
        tensors["losses"] = torch.tensor(self.losses, dtype=torch.float64)
        try:
            CHECKPOINT_FORMAT.write(self.checkpoint_path, tensors)
            UNSAVED_CHECKPOINTS.pop(self.checkpoint_path, None)
        except OSError as error:
            logging.warning("%s could not be written (%s), so it is kept in memory.", self.checkpoint_path, error)
            UNSAVED_CHECKPOINTS.clear()
            UNSAVED_CHECKPOINTS[self.checkpoint_path] = {
                key: value.to("cpu", copy=True) for key, value in tensors.items()
            }

    def load_checkpoint(self) -> None:
        hint = f"Delete {self.checkpoint_path} to train from the start."
        tensors = (
            copy.deepcopy(UNSAVED_CHECKPOINTS.get(self.checkpoint_path))
            or CHECKPOINT_FORMAT.read(self.checkpoint_path, hint)[0]
        )
        self.losses = tensors["losses"].tolist()
        self.module.load_state_dict(get_tensor_group(tensors, "module"))
        state = self.optimizer.state_dict()
        for key, value in get_tensor_group(tensors, "optimiser").items():
            index, name = key.split(".")
            state["state"].setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict(state)
