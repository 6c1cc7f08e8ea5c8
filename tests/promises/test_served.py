"""The server replies as 0.2.0's did. ``record_served`` made the recording."""

import json
from pathlib import Path

import pytest

from tests.promises.served import differences, exchange, flag_defaults, in_folder, save_models
from tests.serving.support import running

RECORDED = json.loads(Path(__file__).with_name("served-0.2.0.json").read_text())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served").resolve()
    save_models(folder)
    return folder


@pytest.mark.parametrize("name", RECORDED["servers"])
def test_each_recorded_field_of_a_reply_has_its_value(name, root):
    server, changes = RECORDED["servers"][name], []
    with running(root / server["model"], *in_folder(server["flags"], root)) as clients:
        for request, reply in server["exchanges"]:
            if request[0] == "POST /v1/completions" and "text/event-stream" in reply:
                # Its last chunk, with the usage, said chat.completion. The SDK's type refuses that.
                reply["text/event-stream"]["whole"]["object"] = "text_completion"
            if found := differences(reply, exchange(clients, root, *request), "reply"):
                changes += [json.dumps(request), *(f"    {line}" for line in found)]
    assert not changes, "\n".join(changes)


def test_each_flag_has_its_default(monkeypatch):
    monkeypatch.delenv("MLX_CACHE_ADMIN_KEY", raising=False)
    defaults = dict(RECORDED["flags"])
    del defaults["--max-tokens"]  # without it, a reply is no longer cut at 512 tokens
    assert differences(defaults, flag_defaults(), "flags") == []


def test_a_lost_or_changed_field_is_a_difference_and_a_new_one_is_not():
    recorded = {"a": [1, 0.5], "b": None}
    assert differences(recorded, {"a": [1, 0.5001], "b": None, "c": 3}, "") == []
    for found in ({"a": [1, 0.5]}, *({"a": a, "b": None} for a in ([1], [2, 0.5], [1, 0.51]))):
        assert len(differences(recorded, found, "")) == 1
