"""The tokens that LeftRefill's authors released for SD2 inpainting (Apache-2.0), fetched on first use."""

import hashlib
import http.client
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .files import ANY_ENCODER_KEY, load_tokens, save_tokens

TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class PretrainedTokens:
    url: str
    size_bytes: int
    sha256: str
    encoder_name: str
    embedding_dim: int
    cached_filename: str

    @property
    def original_filename(self) -> str:
        return urllib.parse.unquote(self.url.rpartition("/")[2])


LEFTREFILL_TOKENS = PretrainedTokens(
    url="https://raw.githubusercontent.com/ewrfcas/LeftRefill/893c3220ffefba7158c1b5c688d344a8a0e3ff80"
    "/check_points/ref_guided_inpainting/ckpts/epoch=7-step=6039.ckpt",
    size_bytes=720_347,
    sha256="6d930efa46d4b41aa15d4b2c7e83f2ee9fdfc4c4c78dd1eeefab2fdfac4ad028",
    encoder_name="clip_h",
    embedding_dim=1024,
    cached_filename="leftrefill-sd2-inpainting.safetensors",
)


def fetch_pretrained_tokens(release: PretrainedTokens, directories: Sequence[Path]) -> Path:
    """Return the cached safetensors file in `directories`, creating it from a local checkpoint or a download."""
    cached_path = find_file(release.cached_filename, directories)
    if cached_path is not None:
        try:
            load_tokens(cached_path)
        except ValueError as error:
            raise ValueError(
                f"{cached_path} cannot be read. Delete it, and the next run will fetch it again."
            ) from error
        return cached_path
    local_checkpoint = find_file(release.original_filename, directories)
    content = local_checkpoint.read_bytes() if local_checkpoint else download_checkpoint(release, directories[0])
    if hashlib.sha256(content).hexdigest() != release.sha256:
        raise ValueError(
            f"{local_checkpoint or 'The download'} does not match sha256 {release.sha256} and was not used. "
            f"{format_manual_download_hint(release, directories[0])}"
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint = Path(temporary_directory) / "tokens.ckpt"
        checkpoint.write_bytes(content)
        save_tokens(
            {release.encoder_name: load_tokens(checkpoint)[ANY_ENCODER_KEY]}, directories[0] / release.cached_filename
        )
    return directories[0] / release.cached_filename


def find_file(filename: str, directories: Sequence[Path]) -> Path | None:
    return next((directory / filename for directory in directories if (directory / filename).is_file()), None)


def download_checkpoint(release: PretrainedTokens, directory: Path) -> bytes:
    try:
        with urllib.request.urlopen(release.url, timeout=TIMEOUT_SECONDS) as response:
            return bytes(response.read(release.size_bytes + 1))
    except (OSError, http.client.HTTPException) as error:
        raise ConnectionError(
            f"LeftRefill's tokens could not be downloaded ({error}). {format_manual_download_hint(release, directory)}"
        ) from error


def format_manual_download_hint(release: PretrainedTokens, directory: Path) -> str:
    return f"Save {release.url} into {directory} without renaming it, then run again."
