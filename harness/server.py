"""A real ComfyUI server on the loopback interface, with Easel installed as a custom-node pack."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import comfyui_version
import requests
import torch

ROOT = Path(__file__).resolve().parents[1]
COMFYUI_DIRECTORY = Path(comfyui_version.__file__).parent
PACK_NAME = "comfyui-easel"
STARTUP_TIMEOUT_SECONDS = 600

Graph = dict[str, dict[str, Any]]


class GraphError(RuntimeError):
    """A validation or execution error, as the front end would display it."""


@dataclass(frozen=True)
class Server:
    url: str
    base_directory: Path
    process: subprocess.Popen[bytes]

    def get(self, route: str) -> Any:
        response = requests.get(f"{self.url}/{route}", timeout=(600, None))  # no read timeout: a run is unbounded
        response.raise_for_status()
        return response.json()

    @cached_property
    def schemas(self) -> Any:
        """The node schemas by node id. They are cached, so their file lists date from the first access."""
        return self.get("object_info")

    def post(self, route: str, body: Any) -> requests.Response:
        return requests.post(f"{self.url}/{route}", json=body, timeout=600)

    def upload(self, image_path: Path) -> str:
        with image_path.open("rb") as file:
            response = requests.post(
                f"{self.url}/upload/image", files={"image": (f"input{image_path.suffix}", file)}, timeout=600
            )
        response.raise_for_status()
        return str(response.json()["name"])

    def add_model(self, model_type: str, file: Path) -> str:
        link = self.base_directory / "models" / model_type / file.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file.resolve())
        return file.name

    def run(self, graph: Graph) -> list[Path]:
        """Queue `graph`, wait for it to finish, and return the paths of the saved outputs."""
        return self.wait_for_outputs(self.post("prompt", {"prompt": graph}).json())

    def wait_for_outputs(self, queue_response: dict[str, Any]) -> list[Path]:
        if "prompt_id" not in queue_response or queue_response["node_errors"]:
            raise GraphError(json.dumps(queue_response))
        (entry,) = self.get(f"easel_test/finished/{queue_response['prompt_id']}").values()
        for event, details in entry["status"]["messages"]:
            if event == "execution_error":
                raise GraphError(f"{details['node_type']}: {details['exception_message']}")
        images = [image for output in entry["outputs"].values() for image in output.get("images", [])]
        return [
            self.base_directory / "output" / image["subfolder"] / image["filename"]
            for image in images
            if image["type"] == "output"
        ]

    def get_last_reports(self) -> list[str]:
        """Return the texts that the most recent run displayed on its nodes."""
        (entry,) = self.get("history?max_items=1").values()
        return [text for output in entry["outputs"].values() for text in output.get("text", [])]


def build_subprocess_environment() -> dict[str, str]:
    """Return the environment variables with which a subprocess imports `easel` and this ComfyUI."""
    search_path = [str(ROOT / "harness" / "alias"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "COMFYUI_DIR": str(COMFYUI_DIRECTORY)}


@contextmanager
def run_server(base_directory: Path, download_directory: Path | None = None) -> Iterator[Server]:
    """Run a server whose models, inputs, outputs and log are in `base_directory`, not in the ComfyUI checkout.

    It loads this Easel checkout, unless `base_directory` already has a pack installed. Downloaded tokens are stored in
    `download_directory`, if it is given.
    """
    for name in ("custom_nodes", "input", "user"):
        (base_directory / name).mkdir(parents=True, exist_ok=True)
    if not any((base_directory / "custom_nodes").iterdir()):
        (base_directory / "custom_nodes" / PACK_NAME).symlink_to(ROOT)
    (base_directory / "custom_nodes" / "stub_nodes.py").symlink_to(ROOT / "harness" / "stub_nodes.py")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, str(COMFYUI_DIRECTORY / "main.py")),
        *("--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(base_directory)),
        *("--database-url", "sqlite:///:memory:", "--disable-api-nodes", "--use-pytorch-cross-attention"),
        *([] if torch.cuda.is_available() else ["--cpu"]),
    ]
    if download_directory is not None:
        (base_directory / "paths.yaml").write_text(
            json.dumps({"easel": {"is_default": True, "embeddings": str(download_directory)}})
        )
        command += ["--extra-model-paths-config", str(base_directory / "paths.yaml")]
    log_path = base_directory / "server.log"
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(
            command, stdout=log_file, stderr=log_file, cwd=base_directory, env=build_subprocess_environment()
        ) as process,
    ):
        try:
            server = Server(f"http://127.0.0.1:{port}", base_directory, process)
            wait_until_ready(server, log_path)
            yield server
        finally:
            process.kill()


def wait_until_ready(server: Server, log_path: Path) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            server.get("queue")
        except requests.ConnectionError:
            time.sleep(0.2)
        else:
            return
    raise RuntimeError(f"ComfyUI did not start:\n{log_path.read_text(errors='replace')}")
