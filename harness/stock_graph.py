"""The reference fill built from ComfyUI's stock nodes, as a baseline. It is given Easel's crop boxes."""

from typing import Any

import nodes as stock
import torch
from comfy_extras import nodes_images, nodes_mask, nodes_post_processing

from ..imaging.core.geometry import Box, Size
from ..imaging.core.placement import Placement, compute_placement
from ..imaging.core.transforms import get_box_center, transform_points
from ..imaging.pipelines.canvas.layout import TargetPanel
from ..imaging.pipelines.canvas.reference_panel import ReferencePanel
from .calls import Checkpoint, call_node, run_fill
from .images import load_stereo_motorcycle
from .timing import Task

GROW_PIXELS, BLEND_PIXELS = 8, 16


def get_crop_inputs(box: Box) -> dict[str, int]:
    return {"x": box.left, "y": box.top, **box.size._asdict()}


def scale_image(image: torch.Tensor, size: Size) -> Any:
    return call_node(stock.ImageScale, image=image, upscale_method="bicubic", **size._asdict())


def crop_to_panel(image: torch.Tensor, placement: Placement) -> Any:
    return scale_image(
        call_node(nodes_images.ImageCrop, image=image, **get_crop_inputs(placement.source_box)), placement.panel_size
    )


def convert_mask_to_image(mask: torch.Tensor) -> Any:
    return call_node(nodes_mask.MaskToImage, mask=mask)


def convert_image_to_mask(image: torch.Tensor) -> Any:
    return call_node(nodes_mask.ImageToMask, image=image)


def get_axis_aligned_placement(reference_panel: ReferencePanel) -> Placement:
    """Return an axis-aligned crop centered on the matched location, because the stock nodes cannot warp."""
    if reference_panel.homography is None or not reference_panel.is_warped:
        return reference_panel.reference_placement
    x, y = map(int, transform_points(reference_panel.homography, get_box_center(reference_panel.placement.source_box)))
    box = Box(y, x, y, x).resize_about_center(reference_panel.placement.source_box.size, reference_panel.reference.size)
    return compute_placement(box, box, reference_panel.reference.size, reference_panel.placement.panel_size)


def build_canvas(
    image: torch.Tensor, mask: torch.Tensor, references: torch.Tensor, target: TargetPanel
) -> tuple[Any, Any]:
    """Return the reference panels and the target panel, concatenated horizontally, and the inpainting mask."""
    panel_size, canvas = target.placement.panel_size, crop_to_panel(image, target.placement)
    for reference, placement in zip(references.split(1), map(get_axis_aligned_placement, target.views), strict=True):
        canvas = call_node(nodes_images.ImageStitch, image1=crop_to_panel(reference, placement), image2=canvas)
    mask_crop = call_node(nodes_mask.CropMask, mask=mask, **get_crop_inputs(target.placement.source_box))
    panel_mask = convert_image_to_mask(scale_image(convert_mask_to_image(mask_crop), panel_size))
    panel_mask = call_node(nodes_mask.GrowMask, mask=panel_mask, expand=scale_length_to_panel(GROW_PIXELS, target))
    empty_mask = call_node(nodes_mask.SolidMask, value=0.0, **Size.from_image(canvas)._asdict())
    seam_column = Size.from_image(canvas).width - panel_size.width
    return canvas, call_node(
        nodes_mask.MaskComposite, destination=empty_mask, source=panel_mask, x=seam_column, operation="add"
    )


def composite_canvas(image: torch.Tensor, canvas: torch.Tensor, canvas_mask: torch.Tensor, target: TargetPanel) -> Any:
    source_box, (height, width) = target.placement.source_box, Size.from_image(canvas)
    right_panel_crop = get_crop_inputs(Box(0, width - target.placement.panel_size.width, height, width))
    inpainted_crop = scale_image(call_node(nodes_images.ImageCrop, image=canvas, **right_panel_crop), source_box.size)
    panel_mask = convert_mask_to_image(call_node(nodes_mask.CropMask, mask=canvas_mask, **right_panel_crop))
    feathered_mask = convert_image_to_mask(
        call_node(
            nodes_post_processing.Blur, image=panel_mask, blur_radius=scale_length_to_panel(BLEND_PIXELS // 2, target)
        )
    )
    return call_node(
        nodes_mask.ImageCompositeMasked,
        destination=image,
        source=inpainted_crop,
        mask=feathered_mask,
        x=source_box.left,
        y=source_box.top,
    )


def scale_length_to_panel(length: int, target: TargetPanel) -> int:
    """Convert `length` from image pixels to panel pixels, where dilation and blurring are far cheaper."""
    return max(round(length * target.placement.panel_size.width / target.placement.source_box.size.width), 1)


def inpaint_canvas(
    job: dict[str, Any], canvas: torch.Tensor, canvas_mask: torch.Tensor, **sampler_settings: Any
) -> Any:
    linked_inputs = {name: job[name] for name in ("positive", "negative", "vae")}
    positive, negative, latent = call_node(
        stock.InpaintModelConditioning, **linked_inputs, pixels=canvas, mask=canvas_mask, noise_mask=False
    )
    prompts = {"positive": positive, "negative": negative}
    latent = call_node(stock.KSampler, model=job["model"], **prompts, latent_image=latent, **sampler_settings)
    return call_node(stock.VAEDecode, vae=job["vae"], samples=latent)


def build_fill_tasks(checkpoint: Checkpoint, reference_count: int, **sampler_settings: Any) -> dict[str, Task]:
    """Return end-to-end tasks, from input images and text to the composited image, for the stock graph and Easel."""
    image, mask, reference = load_stereo_motorcycle()
    references = torch.cat([reference.roll(16 * index, 2) for index in range(reference_count)])
    job = checkpoint.build_fill_job(image, mask, references)
    target = job["layout"].targets[0]

    def run_stock_graph() -> Any:
        texts = {"positive": "" if checkpoint.tokens == "none" else f"embedding:{checkpoint.tokens}", "negative": ""}
        prompts = {
            name: call_node(stock.CLIPTextEncode, clip=checkpoint.clip, text=text) for name, text in texts.items()
        }
        canvas, canvas_mask = build_canvas(image, mask, references, target)
        inpainted_canvas = inpaint_canvas(job | prompts, canvas, canvas_mask, **sampler_settings)
        return composite_canvas(image, inpainted_canvas, canvas_mask, target)

    def run_easel_graph(speed: str) -> Any:
        return run_fill(checkpoint.build_fill_job(image, mask, references), speed=speed, **sampler_settings)

    return {
        "stock": run_stock_graph,
        "Easel exact": lambda: run_easel_graph("exact"),
        "Easel fast": lambda: run_easel_graph("fast"),
    }
