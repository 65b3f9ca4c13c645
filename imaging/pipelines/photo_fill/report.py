"""The report for the user: each source's contribution to each region, or the reason that a reference has none."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mode

from ...core.geometry import Box

NO_MATCH = "does not match the target here"
NOT_SHOWN = "matches, but the hole lies outside it or in its cut-out part"
POOR_FIT = "matches, but looks different around the hole"
BETTER_FIT_EXISTS = "matches, but another fits better"
DUPLICATE = "is the same as the target here, so it still shows what is to be removed"


@dataclass(frozen=True)
class FillStatistics:
    """For one region, or one section of an elongated region."""

    area: int  # pixels
    confident_fraction: float
    synthesized_fraction: float
    contributions: Mapping[str, float | str]  # by reference name, its fraction of the area, or why it has none


def format_percentage(fraction: float) -> str:
    """Format `fraction` without rounding a partial value to 0% or 100%."""
    return f"{min(max(fraction, 0.01), 0.99) if 0 < fraction < 1 - 1e-6 else fraction:.0%}"


def describe_region(number: int, box: Box, sections: Sequence[FillStatistics]) -> str:
    def average_by_area(fractions: Iterable[float | str]) -> float:
        pairs = zip(fractions, sections, strict=True)
        total = sum(fraction * section.area for fraction, section in pairs if not isinstance(fraction, str))
        return total / sum(section.area for section in sections)

    sources, reasons = [], []
    for name in sections[0].contributions:
        contributions = [section.contributions[name] for section in sections]
        if fraction := average_by_area(contributions):
            sources.append(f"{format_percentage(fraction)} from {name}")
        else:
            reasons.append(f"{name} {mode(contributions)}.")
    if fraction := average_by_area(section.synthesized_fraction for section in sections):
        sources.append(f"{format_percentage(fraction)} synthesized from the photo itself")
    confidence = format_percentage(average_by_area(section.confident_fraction for section in sections))
    summary = f"{', '.join(sources)}; {confidence} is sure"
    return " ".join([f"Hole {number} ({box.size} at x {box.left}, y {box.top}): {summary}.", *reasons])


def format_report(statistics: Sequence[Mapping[Box, Sequence[FillStatistics]]]) -> str:
    """Return a line for each region. `statistics` maps, for each image, a region's box to its sections."""
    lines = []
    for index, regions in enumerate(statistics, 1):
        descriptions = [describe_region(number, *region) for number, region in enumerate(regions.items(), 1)]
        prefix = f"Picture {index}. " if len(statistics) > 1 else ""
        lines += [prefix + line for line in descriptions or ["The mask is empty, so nothing was filled."]]
    return "\n".join(lines)
