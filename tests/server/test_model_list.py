"""``/v1/models``, from which chat apps let their users choose."""

import pytest

from tests.server.support import running, user
from tests.support import save_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for module in ("constants", "utils._cache_manager"):
        monkeypatch.setattr(f"huggingface_hub.{module}.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def download(hub, name, *, is_sharded):
    repository, commit = hub / f"models--{name.replace('/', '--')}", "0" * 40
    folder = save_model("llama", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    if is_sharded:
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {}}')


def listed(server):
    return [model.id for model in server.openai.models.list()]


def test_a_folder_is_listed_though_nothing_was_ever_downloaded(hub, tmp_path):
    model = save_model("llama", tmp_path / "model")
    with running(model) as server:
        assert listed(server) == [str(model)]


@pytest.mark.parametrize("is_sharded", [True, False])
def test_the_served_model_is_listed_once_beside_other_downloads(hub, is_sharded):
    download(hub, "some/other", is_sharded=True)
    download(hub, "some/served", is_sharded=is_sharded)
    with running("some/served") as server:
        assert sorted(listed(server)) == ["some/other", "some/served"]
        assert server.chat([user("Hi")], model="some/served", max_tokens=1)["prompt_tokens"] > 0
