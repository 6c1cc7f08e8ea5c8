"""A checkpoint's own sampling, and the budget for thinking."""

import json

import mlx_lm
import pytest

from mlx_cache import CacheEngine
from mlx_cache.chat.errors import FieldError
from mlx_cache.chat.requests.options import Defaults
from mlx_cache.chat.requests.reading import read_turn
from mlx_cache.models.loading.generation_config import checkpoint_sampling
from tests.chat.requests.support import BODIES
from tests.server.support import running, user
from tests.support import save_model

OWN = {"temperature": 1.5, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.3}


@pytest.mark.parametrize("protocol", BODIES)
def test_a_budget_is_read_on_every_route_and_outranks_the_flag(protocol):
    def budget(fields, flag=None):
        turn = read_turn(BODIES[protocol] | fields, protocol, Defaults(thinking_budget=flag))
        return turn.thinking_budget

    assert (budget({}), budget({}, 7), budget({"thinking_budget": 0}, 7)) == (None, 7, 0)
    assert budget({"thinking": {"type": "enabled", "budget_tokens": 5}}, 7) == 5
    assert budget({"reasoning": {"max_tokens": 6}}, 7) == 6
    for wrong in (-1, "5", 1.5):
        with pytest.raises(FieldError, match="thinking"):
            budget({"thinking": {"budget_tokens": wrong}})


@pytest.mark.parametrize(
    ("text", "expected", "is_logged"),
    [
        ('{"do_sample": true, "top_k": -1}', {"temperature": 1, "top_k": 0}, False),
        ('{"do_sample": false, "temperature": 0.7}', {"temperature": 0}, False),
        ('{"top_k": 300, "min_p": null, "repetition_penalty": 1.0}', {}, False),
        ('\ufeff{"top_k": 20.0}\r\n', {"top_k": 20}, False),
        ('{"temperature": NaN, "top_p": 2, "top_k": "5", "min_p": 0.1}', {"min_p": 0.1}, True),
        ("[]", {}, True),
        ("", {}, True),
    ],
)
def test_only_usable_values_are_taken_from_the_file(text, expected, is_logged, tmp_path, caplog):
    (tmp_path / "generation_config.json").write_text(text)
    assert checkpoint_sampling(tmp_path, 272) == expected
    assert ("ignoring" in caplog.text) == is_logged


def test_the_request_outranks_the_flag_and_the_flag_the_checkpoint(tmp_path, capsys):
    folder, fields = save_model("llama", tmp_path / "m"), {"max_tokens": 12, "seed": 1}

    def reply(engine, **more):
        return engine.chat([user("Hi")], **fields | more).text

    with CacheEngine(*mlx_lm.load(str(folder))) as plain:
        changes = [{}, {"top_k": 2}, {"top_k": 5}]
        own, flagged, asked = (reply(plain, **OWN | each) for each in changes)
        greedy = reply(plain)
    assert len({own, flagged, asked, greedy}) == 4
    (folder / "generation_config.json").write_text(json.dumps(OWN))
    with CacheEngine(*mlx_lm.load(str(folder))) as engine:
        assert (reply(engine), reply(engine, temperature=0)) == (own, greedy)
    with running(folder, "--top-k", 2) as server:
        for more, expected in (({}, flagged), ({"top_k": 5}, asked), ({"temperature": 0}, greedy)):
            body = server.call("POST", "/v1/chat/completions", BODIES["chat"] | fields | more)
            assert body["choices"][0]["message"]["content"] == expected
    said = capsys.readouterr().err
    assert "temperature 1.5 (generation_config.json)" in said
    assert "top_k 2 (a flag)" in said
