"""Interpretation of an empty mask by its source node, since the pixels are the same in every case.

From Load Image it means that nothing was painted, from an `unsure` output that nothing remains to inpaint, and from a
segmenter that nothing was detected.
"""

from typing import Any

import nodes as comfyui
import torch
from comfy_api.latest import io
from comfy_execution.graph_utils import is_link

from ..imaging.core.mask_inputs import parse_optional_masks

UNSURE_OUTPUT_NAME = "unsure"
IMAGE_LOADER_NODE_IDS = {"LoadImage", "LoadImageOutput", "LoadImageMask"}


def add_graph_inputs(schema: io.Schema) -> io.Schema:
    """Add to `schema` the hidden inputs that `require_mask` and `drop_placeholder` read."""
    schema.hidden = [io.Hidden.dynprompt, io.Hidden.unique_id]
    return schema


def get_queued_node(hidden: io.HiddenHolder, node_id: str) -> dict[str, Any]:
    """Return the node as it was queued or expanded. `get_node` omits the links of an End Loop that has run."""
    return hidden.dynprompt.original_prompt.get(node_id) or hidden.dynprompt.ephemeral_prompt[node_id]


def is_derived_from_unsure(hidden: io.HiddenHolder) -> bool:
    """Return whether an `unsure` output is upstream of the node's `mask` input, by depth-first search."""
    links, visited = [get_queued_node(hidden, hidden.unique_id)["inputs"]["mask"]], set()
    while links:
        if is_link(link := links.pop()) and tuple(link) not in visited:
            visited.add(tuple(link))
            source = get_queued_node(hidden, link[0])
            node_type = source["class_type"]
            if (
                node_type.startswith("Easel_")
                and comfyui.NODE_CLASS_MAPPINGS[node_type].RETURN_NAMES[link[1]] == UNSURE_OUTPUT_NAME
            ):
                return True
            links += source["inputs"].values()
    return False


def require_mask(mask: torch.Tensor, hidden: io.HiddenHolder | None) -> None:
    """Raise if every frame of `mask` is empty, unless it derives from `unsure`. `hidden` is None outside a graph."""
    if not (hidden and is_derived_from_unsure(hidden)) and parse_optional_masks(mask, "mask") is None:
        raise ValueError(
            "`mask` is empty. Paint the area to fill (right-click the image, Open in MaskEditor). "
            "If the mask comes from a file, check which channel was loaded."
        )


def drop_placeholder(mask: torch.Tensor | None, input_name: str, hidden: io.HiddenHolder | None) -> torch.Tensor | None:
    """Return None if `mask` is Load Image's empty mask, which has the image's size for a palette PNG or a CMYK JPEG."""
    if mask is None or hidden is None:
        return mask
    source_id, _ = get_queued_node(hidden, hidden.unique_id)["inputs"][input_name]
    is_loaded = get_queued_node(hidden, source_id)["class_type"] in IMAGE_LOADER_NODE_IDS
    return None if is_loaded and parse_optional_masks(mask, input_name) is None else mask
