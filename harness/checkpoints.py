"""The miniature models as checkpoints, and a temporary embeddings directory that leaves ComfyUI's unmodified."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import folder_paths

from .calls import Checkpoint
from .miniature import causal_transformer, loading, transformer
from .miniature.render import PANEL_SIZE


@contextmanager
def use_temporary_embeddings_directory(download_directory: Path | None = None) -> Iterator[Path]:
    """Replace ComfyUI's embeddings directories with a temporary one that holds the miniature's token files.

    `download_directory`, if given, is listed first and receives downloaded tokens.
    """
    original = folder_paths.folder_names_and_paths["embeddings"]
    with tempfile.TemporaryDirectory() as directory:
        for token_file in loading.WEIGHTS_DIRECTORY.glob("miniature-*.safetensors"):
            shutil.copy(token_file, directory)
        set_embeddings_directories(
            ([str(download_directory), directory] if download_directory else [directory], original[1])
        )
        try:
            yield Path(directory)
        finally:
            set_embeddings_directories(original)


def get_embeddings_directory() -> Path:
    return Path(folder_paths.get_folder_paths("embeddings")[-1])


def set_embeddings_directories(directories_and_suffixes: tuple[list[str], set[str]]) -> None:
    folder_paths.folder_names_and_paths["embeddings"] = directories_and_suffixes
    folder_paths.filename_list_cache.pop("embeddings", None)


def load_miniature(multi_view: bool = False) -> Checkpoint:
    tokens = f"miniature-{'multi-view' if multi_view else 'refill'}.safetensors"
    return Checkpoint(
        loading.load_model(multi_view), loading.load_clip(), loading.load_vae(), tokens, panel_size=PANEL_SIZE
    )


def load_miniature_transformer() -> Checkpoint:
    components = transformer.load_transformer(), transformer.WordEncoder(), transformer.load_packed_vae()
    return Checkpoint(*components, panel_size=PANEL_SIZE)


def load_causal_miniature() -> Checkpoint:
    model, clip = causal_transformer.load_causal_transformer(), causal_transformer.PrefixWordEncoder()
    return Checkpoint(model, clip, transformer.load_packed_vae(), panel_size=PANEL_SIZE)
