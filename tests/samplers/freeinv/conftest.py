"""Helpers shared by the FreeInv tests."""

from comfy.patcher_extension import WrappersMP

from easel.harness.editing import build_edit_job


def compute_max_error(result, expected):
    return float((result - expected).abs().max())


def build_case_job(checkpoint, case, images=None):
    """Return the edit job for `case`'s captions, on `images` [B, H, W, C] or else on its source image."""
    images = case.source_image[None] if images is None else images
    return build_edit_job(checkpoint, images, case.scene.caption, case.edited_scene.caption)


def record_batch_sizes(model):
    """Return a clone of `model`, and a list that receives the batch size of each of its forward passes."""
    model, batch_sizes = model.clone(), []

    def record_batch_size(executor, x, *args, **kwargs):
        batch_sizes.append(len(x))
        return executor(x, *args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "record_batch_size", record_batch_size)
    return model, batch_sizes
