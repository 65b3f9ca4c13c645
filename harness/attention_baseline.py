"""Block-causal attention computed per view, against a single pass with a dense mask."""

from functools import partial

import comfy.model_management
import torch
from comfy.ldm.modules.attention import optimized_attention

from ..attention.cross_view import attend_across_views
from ..attention.intercept import AttentionCall
from ..imaging.core.geometry import Size
from .dense_attention import build_block_attention_mask, compute_dense_attention
from .reporting import TableRow
from .timing import benchmark_tasks, measure_peak_tensor_bytes

HEAD_COUNT, EMBEDDING_DIM = 5, 320  # SD2's outermost layers


def compare_with_dense_attention(grid: Size, view_count: int) -> TableRow:
    """Return time, memory and output difference for one layer over `view_count` views of `grid` tokens each."""
    device, token_count = comfy.model_management.get_torch_device(), grid.height * grid.width
    dtype = comfy.model_management.unet_dtype(device)
    query, key, value = torch.randn(3, view_count, token_count, EMBEDDING_DIM, device=device, dtype=dtype)
    attention_call = AttentionCall(
        query,
        key,
        value,
        HEAD_COUNT,
        slice(0, token_count),
        grid,
        0,
        {},
        partial(optimized_attention, heads=HEAD_COUNT),
    )
    # Excluded from the timing, because layers can share it.
    mask = build_block_attention_mask(view_count, token_count, causal=True).to(query)
    per_view = partial(attend_across_views, attention_call, view_count, causal=True)
    additive = partial(compute_dense_attention, optimized_attention, [query, key, value], HEAD_COUNT, view_count, mask)
    boolean = partial(
        compute_dense_attention, optimized_attention, [query, key, value], HEAD_COUNT, view_count, mask == 0
    )
    measurements = benchmark_tasks(
        {"additive": additive, "boolean": boolean, "easel": per_view},
        rounds=5 if token_count * view_count < 10_000 else 2,
    )
    return {
        "Tokens a view": token_count,
        "Views": view_count,
        "Easel ms": f"{1e3 * measurements['easel'].seconds:.0f}",
        "Against a boolean mask": f"{measurements['boolean'].seconds / measurements['easel'].seconds:.2f}x",
        "Against an additive mask": f"{measurements['additive'].seconds / measurements['easel'].seconds:.2f}x",
        "Dense MB": f"{(measure_peak_tensor_bytes(additive) + mask.nbytes) / 1e6:.0f}",
        "Easel MB": f"{measure_peak_tensor_bytes(per_view) / 1e6:.0f}",
        "Largest difference": f"{(per_view() - additive()).abs().max():.0e}",
    }
