import folder_paths
import pytest


@pytest.fixture(scope="module", autouse=True)
def _temporary_user_directory(tmp_path_factory):
    """Loading the pack writes the samples manifest to the user directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder_paths, "user_directory", str(tmp_path_factory.mktemp("user")))
        yield
