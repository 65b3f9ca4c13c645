"""Command-line selection of benchmark sections."""

import argparse
from collections.abc import Callable, Iterator, Mapping

import torch

from ..harness.checkpoints import use_temporary_embeddings_directory
from ..harness.reporting import TableRow, print_environment, print_table

Section = Callable[[], Iterator[TableRow]]  # its docstring is printed as the table's title


def run_sections(
    command: str, default_sections: Mapping[str, Section], optional_sections: Mapping[str, Section]
) -> None:
    """Print the table of each section named on the command line, or of all `default_sections` if none is named."""
    sections = {**default_sections, **optional_sections}
    parser = argparse.ArgumentParser(command)
    parser.add_argument("only", nargs="*", metavar="ONLY", help=f"any of: {', '.join(sections)}")
    names = parser.parse_args().only or list(default_sections)
    if unknown := set(names) - set(sections):
        parser.error(f"ONLY={unknown.pop()} is not a section. Choose from {', '.join(sections)}")
    print_environment()
    with use_temporary_embeddings_directory(), torch.inference_mode():
        for name in names:
            print_table(f"{name}: {sections[name].__doc__}", sections[name]())
