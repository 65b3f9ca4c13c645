import pytest

from easel.harness.browser import open_front_end
from easel.harness.server import run_server
from easel.harness.workflow_overrides import add_test_files
from easel.harness.workflows import MINIMUM_HOST_VERSIONS, is_runnable


@pytest.fixture(autouse=True)
def _skip_unrunnable_template(request):
    """Skip a server test whose parameter `name` is a template with nodes that this ComfyUI lacks."""
    name = request.node.callspec.params.get("name", "") if hasattr(request.node, "callspec") else ""
    if "server" in request.fixturenames and not is_runnable(name):
        pytest.skip(f"{name} needs ComfyUI {MINIMUM_HOST_VERSIONS[name]}")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("comfyui")) as running_server:
        add_test_files(running_server)
        yield running_server


@pytest.fixture(scope="module")
def browser(server):
    with open_front_end(server) as front_end:
        yield front_end


@pytest.fixture
def count_forward_passes(server):
    """A function that returns how many forward passes `EaselTest_LogPasses` has logged since the server started."""
    return lambda: (server.base_directory / "server.log").read_bytes().count(b"The model ran")
