"""The `report` output, which lists the settings that a node resolved."""

import logging
from collections.abc import Mapping

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io, ui

from ..families.family import UNKNOWN, detect_family
from ..families.schedule import get_scheduler_node


def build_report_output() -> io.Output:
    return io.String.Output(display_name="report", tooltip="The settings that were used. Connect Preview as Text.")


def build_node_output(*outputs: object, report: str) -> io.NodeOutput:
    """Append `report` to `outputs`, and copy it to the log and to the prompt's history.

    It is an output because the front end removes a node's progress text when the run ends.
    """
    logging.info("Easel: %s", report)
    return io.NodeOutput(*outputs, report, ui=ui.PreviewText(report))


def describe_settings(model: ModelPatcher, requested: object, resolved: Mapping[str, float | str]) -> str:
    """Format the `resolved` widget values, marking as automatic each that differs from its attribute of `requested`."""
    network = model.get_model_object("diffusion_model")
    family = detect_family(network)
    model_name = f"{type(network).__name__} (unknown model, generic values)" if family is UNKNOWN else family.name
    values = (
        f"{widget} {value if isinstance(value, str) else f'{value:g}'}"
        f"{' (auto)' * (value != getattr(requested, widget))}"
        for widget, value in resolved.items()
    )
    node = get_scheduler_node(model, str(resolved.get("scheduler")))
    return f"{model_name}: {', '.join(values)}{f", with {node.name}'s sigmas" if node else ''}"


def describe_sampler_settings(model: ModelPatcher, requested: object, resolved: object) -> str:
    """Format the four widgets that a preset sets, which are attributes of `requested` and `resolved`."""
    names = "steps", "cfg", "sampler_name", "scheduler"
    return describe_settings(model, requested, {name: getattr(resolved, name) for name in names})
