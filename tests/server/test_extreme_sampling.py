"""No sampling field, however extreme, turns a reply into garbage."""

import json
import math

import pytest

from tests.server.support import ROUTES, running, user
from tests.support import save_model


@pytest.fixture(scope="module", params=["float32", "float16"])
def server(request, tmp_path_factory):
    folder = save_model("llama", tmp_path_factory.mktemp("model"))
    with running(folder, "--dtype", request.param) as clients:
        yield clients


def post(server, **fields):
    body = {"messages": [user("Hi")], "max_tokens": 4, "logprobs": True, **fields}
    response = server.http("POST", ROUTES["chat"], body)
    return response.status, json.loads(response.text)


def drawn(server, **fields):
    entries = post(server, **fields)[1]["choices"][0]["logprobs"]["content"]
    assert all(-9999 < entry["logprob"] <= 0 for entry in entries)
    return [entry["id"] for entry in entries]


@pytest.mark.parametrize(
    "fields",
    [
        *({"logit_bias": {"9": bias}} for bias in ("nan", "NaN", "inf", math.inf, 1e39)),
        {"logit_bias": dict.fromkeys(map(str, range(256)), -math.inf)},
        *({name: 1e39} for name in ("temperature", "repetition_penalty", "presence_penalty")),
        {"frequency_penalty": -math.inf},
    ],
)
def test_a_value_that_has_no_meaning_is_refused_by_name(server, fields):
    status, reply = post(server, **fields)
    assert (status, reply["error"]["param"]) == (400, *fields)


def test_a_value_that_would_overflow_has_the_effect_that_it_tends_to(server):
    greedy = drawn(server)
    assert drawn(server, logit_bias={"9": 1e30}) == [9] * 4
    assert greedy[0] not in drawn(server, logit_bias={str(greedy[0]): "-inf"})
    assert drawn(server, temperature=1e-300) == drawn(server, temperature=1, top_p=1e-30) == greedy
    assert 0 not in drawn(server, repetition_penalty=1e-30) + drawn(server, presence_penalty=-1e30)
