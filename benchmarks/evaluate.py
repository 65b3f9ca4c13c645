"""`make evaluate`: parity with the authors' implementations, and output quality."""

from . import (
    canvas_quality,
    edit_quality,
    family_parity,
    fast_quality,
    fill_quality,
    mosaic_quality,
    outpainting_quality,
    paste_quality,
    reconstruction,
    scene_quality,
    training_quality,
)
from .sections import Section, run_sections

# The keys are the names that ONLY= accepts and docs/measurements.md cites.
DEFAULT_SECTIONS: dict[str, Section] = {
    "perfect_model": canvas_quality.evaluate_canvas_round_trip,
    "ranking": canvas_quality.evaluate_variation_ranking,
    "parity": fill_quality.evaluate_diffusers_parity,
    "reference": fill_quality.evaluate_reference_use,
    "views": fill_quality.evaluate_reference_counts,
    "unrelated": fill_quality.evaluate_unrelated_reference,
    "routes": fill_quality.evaluate_fusion_strategies,
    "mosaics": mosaic_quality.evaluate_reference_mosaics,
    "heat": fill_quality.evaluate_attention_maps,
    "fast": fast_quality.evaluate_fast_mode,
    "fast_short": fast_quality.evaluate_fast_mode_short_schedule,
    "fast_views": fast_quality.evaluate_fast_mode_multi_view,
    "hole_quality": fast_quality.evaluate_masked_token_sampling,
    "prefix_quality": fast_quality.evaluate_causal_prefix_sampling,
    "backoff": fast_quality.evaluate_backoff,
    "ddim_parity": reconstruction.evaluate_ddim_parity,
    "round_trip": reconstruction.evaluate_reconstruction,
    "round_trip_default": reconstruction.evaluate_reconstruction_default_steps,
    "editors": edit_quality.evaluate_editors,
    "edit_rivals": edit_quality.evaluate_edit_baselines,
    "outlines": edit_quality.evaluate_outline_overlap,
    "clips": edit_quality.evaluate_video_edits,
    "paste_known": paste_quality.evaluate_paste_synthetic_edits,
    "paste_toys": paste_quality.evaluate_paste_miniature_edits,
    "paste_clip": paste_quality.evaluate_paste_video,
    "expansion": outpainting_quality.evaluate_subject_expansion,
    "hybrid": outpainting_quality.evaluate_hybrid_weights,
    "on_photo": scene_quality.evaluate_shadow_transfer,
    "on_photo_miniature": scene_quality.evaluate_shadow_transfer_miniature,
    "relighting": scene_quality.evaluate_relighting,
    "tile_seams": scene_quality.evaluate_tile_seams,
    "left_to_right": training_quality.evaluate_left_to_right_training,
    "poses": training_quality.evaluate_pose_conditioning,
    "turntables": training_quality.evaluate_turntable_modes,
}
OPTIONAL_SECTIONS: dict[str, Section] = {
    "families": family_parity.evaluate_editing_families,
    "round_trip_v": reconstruction.evaluate_reconstruction_v_prediction,
    "round_trip_flow": reconstruction.evaluate_reconstruction_flow,
    "paste_real": paste_quality.evaluate_paste_real_edits,
    "paste_redrawn": paste_quality.evaluate_paste_vae_reconstructions,
    "on_photo_24mp": scene_quality.evaluate_shadow_transfer_24mp,
    "on_photo_vae": scene_quality.evaluate_shadow_transfer_vae,
}

if __name__ == "__main__":
    run_sections("make evaluate", DEFAULT_SECTIONS, OPTIONAL_SECTIONS)
