import pytest

from tests.server.support import running, save_scripted


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A recurrent model, on which a prompt that parts early loses the most."""
    return save_scripted("qwen3_next", tmp_path_factory.mktemp("models") / "scripted")


@pytest.fixture
def server(scripted):
    with running(scripted) as clients:
        yield clients
