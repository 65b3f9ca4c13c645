"""LeftRefill prompt tuning on directories of scenes."""
