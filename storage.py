"""Versioned safetensors files, written atomically."""

import itertools
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import safetensors.torch
import torch
from safetensors import SafetensorError

MAX_STEM_LENGTH = 60
STALE_AFTER_SECONDS = 24 * 3600
TEMPORARY_PREFIX = f".easel-{platform.node()}-"
TensorDict = dict[str, torch.Tensor]


@dataclass(frozen=True)
class FileFormat:
    """A kind of safetensors file, whose metadata stores `version` under `version_key`."""

    name: str
    version_key: str
    version: int

    def write(self, path: Path, tensors: TensorDict, **metadata: str) -> None:
        tensors = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        try:
            with atomic_write(path) as temporary_path:
                temporary_path.touch()
                default_mode = temporary_path.stat().st_mode  # safetensors would set owner-only permissions
                safetensors.torch.save_file(tensors, temporary_path, {self.version_key: str(self.version), **metadata})
                temporary_path.chmod(default_mode)
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
        except SafetensorError as error:  # raised for a full disk
            raise OSError(str(error)) from error

    def read(self, path: Path, hint: str = "Download or copy it again.") -> tuple[TensorDict, dict[str, str]]:
        """Return (tensors, metadata). `hint` is the remedy in the error for a corrupt file.

        A file without a version is accepted: it may come from another tool, and the caller validates its contents.
        """
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                # Clone, because Windows cannot replace a file that is still memory-mapped.
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118  (not a dict)
        except SafetensorError as error:
            raise ValueError(f"{path.name} cannot be read: it is damaged or cut short. {hint}") from error
        if (version := metadata.get(self.version_key, str(self.version))) != str(self.version):
            raise ValueError(
                f"{path.name} is in {self.name} format {version}, and this Easel reads {self.version}. Update Easel."
            )
        return tensors, metadata


def get_tensor_group(tensors: TensorDict, name: str) -> TensorDict:
    """Return the `tensors` whose keys start with `name` and a dot, with that prefix removed."""
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    remove_stale_temporaries(path.parent)
    # tempfile's directories are owner-only, and on Windows a file keeps those permissions when it is moved out.
    (directory := path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{uuid.uuid4().hex[:8]}")).mkdir(parents=True)
    try:
        yield directory / "draft"
        (directory / "draft").replace(path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@cache
def remove_stale_temporaries(directory: Path) -> None:
    """Remove what killed processes left in `directory`. Another host's temporaries are stale only by their age."""
    for path in directory.glob(".easel-*"):
        pid_match = re.fullmatch(rf"{re.escape(TEMPORARY_PREFIX)}(\d+)-\w+", path.name)
        with suppress(OSError):
            is_expired = time.time() - path.stat().st_mtime > STALE_AFTER_SECONDS
            if is_expired or (pid_match and not psutil.pid_exists(int(pid_match[1]))):
                shutil.rmtree(path)


@contextmanager
def reserve_filename(name: str, *directories: Path) -> Iterator[str]:
    """Yield a numbered filename that is unused in all `directories`, locked against other threads and processes.

    `name` is sanitized and never rejected, so that an invalid character cannot discard a long run's result.
    """
    stem = re.sub(r"[^\w -]+", "_", name)[:MAX_STEM_LENGTH]
    try:
        directories[0].mkdir(parents=True, exist_ok=True)
        for filename in (f"{stem}_{number:03}.safetensors" for number in itertools.count(1)):
            try:
                (lock_directory := directories[0] / f".easel-{filename}").mkdir()  # atomic: one caller succeeds
            except FileExistsError:
                continue
            try:
                if not any((directory / filename).exists() for directory in directories):
                    yield filename
                    return
            finally:
                lock_directory.rmdir()
    except OSError as error:
        raise OSError(
            f"`{name}` could not be saved in {' and '.join(map(str, directories))} ({error}). "
            "Free some disk space or grant write permission, then run again. Training progress is retained."
        ) from error
