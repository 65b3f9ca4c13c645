"""Cache invalidation for saving nodes. After a saved file is deleted, ComfyUI would replay the cached result."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class SaveTracker:
    latest_paths: dict[str, list[Path]] = field(default_factory=dict)  # keyed by the node's `name` input
    deletion_counts: Counter[str] = field(default_factory=Counter)

    def record_save(self, name: str, paths: list[Path]) -> str:
        """Record that `paths` were saved under `name`, and return the message for the user."""
        self.latest_paths[name] = paths
        return f"Saved {' and '.join(map(str, paths))}. Press R to list new files."

    def compute_fingerprint(self, name: str | None) -> int:
        """Return how many saves under `name` were deleted, or the total if `name` is None, as a linked input is.

        Saving does not change the count; otherwise each queued run would save another copy.
        """
        for deleted_name in [key for key, paths in self.latest_paths.items() if not all(map(Path.exists, paths))]:
            del self.latest_paths[deleted_name]
            self.deletion_counts[deleted_name] += 1
        return self.deletion_counts.total() if name is None else self.deletion_counts[name]
