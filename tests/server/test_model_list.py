"""``/v1/models``, from which chat apps let their users choose."""

import json
import shutil

import anthropic
import openai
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
    ids = [model.id for model in server.openai.models.list()]
    assert [model.id for model in server.anthropic.models.list(limit=1)] == ids
    return ids


def test_a_folder_is_listed_though_nothing_was_ever_downloaded(hub, tmp_path):
    model = save_model("llama", tmp_path / "model")
    with running(model) as server:
        assert listed(server) == [str(model)]
        assert server.openai.models.retrieve(str(model)).input_modalities == ["text"]
        shutil.rmtree(model)
        assert listed(server) == [server.openai.models.retrieve(str(model)).id] == [str(model)]


@pytest.mark.parametrize("is_sharded", [True, False])
def test_the_served_model_is_listed_once_beside_other_downloads(hub, is_sharded):
    download(hub, "some/other", is_sharded=True)
    download(hub, "some/served", is_sharded=is_sharded)
    with running("some/served") as server:
        assert sorted(listed(server)) == ["some/other", "some/served"]
        assert server.chat([user("Hi")], model="some/served", max_tokens=1)["prompt_tokens"] > 0


def test_both_clients_get_one_model_by_its_id_or_a_404(hub):
    for name in "abc":
        download(hub, f"some/{name}", is_sharded=True)
    with running("some/a", "--context-length", 2048) as server:
        for library in (openai, anthropic):
            models = getattr(server, library.__name__).models
            found = [models.retrieve(name) for name in ("some/a", "default_model", "some/b")]
            assert [model.id for model in found] == ["some/a", "some/a", "some/b"]
            assert [getattr(m, "max_input_tokens", None) for m in found] == [2048, 2048, None]
            for name in ("gpt-4o", "some/d", "/no/such", "a\0"):
                with pytest.raises(library.NotFoundError, match="there is no model"):
                    models.retrieve(name)
        pages = server.anthropic.models.list(before_id="some/a", limit=1).iter_pages()
        assert [[model.id for model in page.data] for page in pages] == [["some/c"], ["some/b"]]
        for query in ({"limit": 0}, {"after_id": "none"}):
            with pytest.raises(anthropic.BadRequestError, match=next(iter(query))):
                server.anthropic.models.list(**query)


def test_a_route_that_is_not_served_says_so_in_the_clients_own_form(server):
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings is not served") as raised:
        server.openai.embeddings.create(model="x", input="Hi")
    assert raised.value.type == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError, match="GET /v1/files is not served") as raised:
        server.anthropic.get("/v1/files", cast_to=object)
    assert (raised.value.body["type"], raised.value.type) == ("error", "not_found_error")
    response = server.http("GET", "/v1/messages")
    assert (response.status, response.headers["Allow"]) == (405, "POST")
    assert json.loads(response.text)["error"]["message"].endswith("That path takes POST")
