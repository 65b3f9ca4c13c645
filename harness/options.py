"""Command-line options shared by `make demo` and `make verify`. Make passes an unset option as an empty string."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from comfy.samplers import SCHEDULER_NAMES

from .server import ROOT

EMBEDDINGS_CACHE_DIRECTORY = ROOT / ".build" / "embeddings"  # so that the authors' tokens are downloaded only once


def make_optional(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return an argparse type that maps the empty string to None, and otherwise calls `parse`."""

    def parse_optional(text: str) -> Any:
        return parse(text) if text else None

    return parse_optional


def parse_existing_file(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise argparse.ArgumentTypeError(f"there is no file at {text}")
    return path


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be 1 or more, but is {text}")
    return int(text)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=make_optional(parse_existing_file))
    parser.add_argument(
        "--tokens", type=make_optional(lambda text: text if text == "none" else parse_existing_file(text))
    )
    parser.add_argument("--text", default="")
    parser.add_argument("--steps", type=make_optional(parse_positive_int))
    parser.add_argument("--panel-size", type=make_optional(parse_positive_int))
    parser.add_argument("--cfg", type=make_optional(float))
    parser.add_argument("--scheduler", choices=("", *SCHEDULER_NAMES))


def get_specified_options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) not in (None, "")}
