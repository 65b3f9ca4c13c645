"""Aligned Fill: filling masked regions from reference images, and by patch synthesis where they show nothing."""
