"""`make bench`: time and memory against the baselines. Optional sections run only when named in ONLY=."""

from . import (
    aligned_fill,
    cancellation,
    clip_fill,
    clip_fill_footage,
    editing_model_speed,
    fill_speed,
    node_speed,
    paste_quality,
    patch_synthesis,
    sampler_speed,
    server_speed,
    training_speed,
)
from .sections import Section, run_sections

# The keys are the names that ONLY= accepts and docs/measurements.md cites.
DEFAULT_SECTIONS: dict[str, Section] = {
    "aligned": aligned_fill.benchmark_aligned_fill,
    "aligned_scaling": aligned_fill.benchmark_aligned_fill_scaling,
    "clip_fill": clip_fill.benchmark_clip_fill,
    "clip_footage": clip_fill_footage.benchmark_real_footage,
    "clip_fill_scaling": clip_fill.benchmark_clip_fill_scaling,
    "canvas": node_speed.benchmark_canvas,
    "attention": sampler_speed.benchmark_attention,
    "server": server_speed.benchmark_server_latency,
    "job": fill_speed.benchmark_short_fill,
    "one_reference": fill_speed.benchmark_one_reference,
    "four_references": fill_speed.benchmark_four_references,
    "edit": sampler_speed.benchmark_edit,
    "transforms": sampler_speed.benchmark_latent_transforms,
    "long_clip": sampler_speed.benchmark_long_video_edit,
    "paste_speed": paste_quality.benchmark_paste_edit,
    "outpainting": sampler_speed.benchmark_outpainting,
    "subjects": node_speed.benchmark_subject_compositing,
    "many_scenes": training_speed.benchmark_dataset_scaling,
    "long_queue": server_speed.benchmark_memory_growth,
    "loading": server_speed.benchmark_pack_loading,
}
OPTIONAL_SECTIONS: dict[str, Section] = {
    "aligned_hard": aligned_fill.benchmark_hard_cases,
    "synthesis": patch_synthesis.benchmark_quality,
    "synthesis_speed": patch_synthesis.benchmark_speed,
    "one_reference_512": fill_speed.benchmark_one_reference_512,
    "sdxl": fill_speed.benchmark_sdxl,
    "flux": fill_speed.benchmark_flux,
    "klein": fill_speed.benchmark_klein,
    "klein_whole": fill_speed.benchmark_klein_full_depth,
    "qwen": fill_speed.benchmark_qwen,
    "editing_operations": editing_model_speed.count_operations,
    "editing_models": editing_model_speed.benchmark_editing_models,
    "small_card": fill_speed.benchmark_limited_vram,
    "photo_sweep": node_speed.benchmark_image_scaling,
    "clip_footage_1080p": clip_fill_footage.benchmark_real_footage_1080p,
    "clip_sweep": node_speed.benchmark_video_scaling,
    "cancellation": cancellation.benchmark_cancellation,
    "leads": server_speed.benchmark_main_templates,
    "prefixes": sampler_speed.benchmark_novel_views,
    "training_step": training_speed.benchmark_training_step,
    "workflows": server_speed.benchmark_workflows,
    "node_shares": server_speed.benchmark_node_overhead,
}

if __name__ == "__main__":
    run_sections("make bench", DEFAULT_SECTIONS, OPTIONAL_SECTIONS)
