"""Schemas and forced calls through the server, on a model that would never write them itself."""

import concurrent.futures
import functools
import json
from typing import Literal

import mlx.core as mx
import pytest
from llguidance import LLParserLimits
from mlx_lm import load
from mlx_lm.generate import generate_step
from pydantic import BaseModel, ConfigDict, Field

from mlx_cache.chat.replies.grammars.compiling import Grammars
from mlx_cache.engine.grammar import Matcher
from tests.chat.replies.grammars.support import turn_of
from tests.engine.stress import with_room_for
from tests.server.protocols import APIS, ERRORS, TOOL
from tests.server.support import ANSWER, THOUGHT, running, until, user
from tests.support import save_model


class Forecast(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    city: str = Field(min_length=6, max_length=12)
    sky: Literal["sun", "rain"]
    degrees: int = Field(ge=-40, le=40)


class Sky(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    sky: Literal["sun", "rain"]


SPACES = (3, 4)  # the tokens with which a model that has no opinion would pad
SCHEMA = Forecast.model_json_schema()
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="module")
def expected(llama):
    """Stock mlx-lm's greedy reply to a text, under the same masks."""
    model, tokenizer = load(llama)
    grammar, _ = Grammars(tokenizer).of(turn_of(schema=SCHEMA), begins_thinking=False)

    @functools.cache
    def expected(text, is_constrained=True):
        matcher, prompt, reply = Matcher(grammar), tokenizer.encode(text), []

        def mask(tokens, logits):
            if tokens[-1].item() in tokenizer.eos_token_ids:  # mlx-lm runs one step ahead
                return logits
            allowed = matcher.allowed(tokens[len(prompt) :].tolist(), logits.shape[-1])
            logits[:, 3] -= 100  # long runs of white space would only cost time
            return mx.where(mx.array(allowed), logits, -mx.inf)

        options = {"logits_processors": [mask]} if is_constrained else {"max_tokens": 40}
        for token, _ in generate_step(mx.array(prompt), model, **options):
            if token in tokenizer.eos_token_ids:
                break
            reply.append(token)
        return tokenizer.decode(reply)

    return expected


@pytest.fixture(scope="module")
def server(scripted):
    with running(scripted) as clients:
        yield clients


def complete(server, prompt, **body):
    body = {"prompt": prompt, "response_format": FORMAT, "logit_bias": {3: -100}} | body
    return [choice["text"] for choice in server.call("POST", "/v1/completions", body)["choices"]]


@pytest.mark.parametrize("name", APIS)
def test_a_model_thinks_and_then_follows_the_schema_with_the_same_prompt(name, server):
    api = APIS[name](server, stream=True)
    plain, typed = (
        api.ask(thinks=True),
        api.ask(thinks=True, schema=Sky.model_json_schema(), logit_bias=dict.fromkeys(SPACES, -1)),
    )
    Sky.model_validate_json(typed.text)
    assert (typed.thinking, typed.ending, typed.calls) == (THOUGHT, "end", [])
    assert typed.cache["cached_tokens"] == plain.cache["prompt_tokens"] - 1
    with pytest.raises(ERRORS, match="uniqueItems") as raised:
        api.ask(schema={"type": "array", "uniqueItems": True})
    assert raised.value.status_code == 400


@pytest.mark.parametrize("name", APIS)
def test_forced_and_strict_calls_are_valid(name, server):
    api, tool = APIS[name](server, stream=False), TOOL | {"parameters": Sky.model_json_schema()}
    other, strict = tool | {"name": "other"}, tool | {"strict": True}
    assert api.ask(tools=[strict]).text == ANSWER
    ask = functools.partial(api.ask, logit_bias=dict.fromkeys(SPACES, -1))
    replies = [
        ("weather", ask(tools=[tool], tool_choice="required", max_tokens=60)),
        ("other", ask(tools=[tool, other], force="other")),
        ("weather", ask(tools=[strict], thinks=True)),  # it would pass other arguments
    ]
    for called, reply in replies:
        assert reply.calls[0][0] == called
        Sky.model_validate(reply.calls[0][1])


@pytest.mark.parametrize("name", APIS)
def test_the_formats_of_other_servers_are_obeyed_or_refused_by_name(name, server):
    ask = functools.partial(APIS[name](server, stream=name == "chat").ask, thinks=True)
    for fields, text in [
        ({"guided_choice": ["\n rain"]}, "\n rain"),
        ({"guided_regex": "7{3}"}, "777"),
        ({"grammar": 'root ::= "a" b\nb ::= "c"'}, "ac"),
        ({"structured_outputs": {"choice": ["sun"]}}, "sun"),
    ]:
        reply = ask(**fields)
        assert (reply.thinking, reply.text, reply.ending) == (THOUGHT, text, "end")
    assert json.loads(ask(guided_json='{"const": "a"}').text) == "a"
    with pytest.raises(ERRORS, match=r"structured_outputs\.structural_tag") as raised:
        ask(structured_outputs={"structural_tag": "{}"})
    assert raised.value.status_code == 400


def at_once(server, *requests):
    """All of them are waiting before the first step is taken."""
    held, submit = [], server.scheduler.submit
    server.scheduler.submit = lambda *jobs: held.extend(jobs)
    with concurrent.futures.ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(complete, server, **request) for request in requests]
        until(lambda: len(held) == len(requests))
        server.scheduler.submit = submit
        submit(*held)
    return futures


FREE = {"prompt": "Free", "response_format": None, "logit_bias": None, "max_tokens": 40}


@pytest.mark.parametrize("is_short_of_memory", [False, True])
def test_replies_in_one_batch_are_those_that_each_gets_alone(
    is_short_of_memory, llama, expected, monkeypatch
):
    monkeypatch.setattr("mlx_cache.engine.policy._HEADROOM_TOKENS", 4)
    with running(llama, memory_limit=0) as server:
        if is_short_of_memory:
            with_room_for(server.scheduler, 3, 32)
        found = at_once(server, FREE, {"prompt": "Oslo"}, {"prompt": "Rome"})
        assert (server.scheduler.stats()["suspensions"] > 0) == is_short_of_memory
    texts = [future.result()[0] for future in found]
    assert texts == [expected("Free", is_constrained=False), expected("Oslo"), expected("Rome")]
    Forecast.model_validate_json(texts[1])


def test_samples_differ_and_a_seed_repeats_them(llama):
    drawn = {"seed": 5, "temperature": 1, "logit_bias": dict.fromkeys(SPACES, -100)}
    with running(llama) as server:
        first, again = (complete(server, "Oslo", n=3, **drawn) for _ in range(2))
        banned = dict.fromkeys(range(256), "-inf")
        biased = complete(server, "Oslo", logit_bias=banned, max_tokens=1)
    assert first == again
    assert len({Forecast.model_validate_json(text).city for text in first}) == 3
    assert biased == ["{"]


def test_a_draft_model_does_not_change_the_reply(llama, expected, tmp_path):
    with running(llama, "--draft-model", save_model("qwen3", tmp_path / "draft")) as server:
        found = [complete(server, "Oslo", num_draft_tokens=count) for count in (0, 2)]
    assert found == [[expected("Oslo")]] * 2


@pytest.mark.parametrize("has_draft", [False, True])
def test_a_matcher_that_fails_takes_no_other_request_with_it(
    has_draft, llama, expected, monkeypatch
):
    limits = LLParserLimits(max_lexer_states=40, precompute_large_lexemes=False)
    monkeypatch.setattr("mlx_cache.engine.grammar.LIMITS", limits)
    with running(llama, *["--draft-model", llama] * has_draft) as server:
        free, failing = at_once(server, FREE, {"prompt": "Oslo"})
    assert "could not be held to its schema" in str(failing.exception())
    assert free.result() == [expected("Free", is_constrained=False)]


class City(BaseModel):
    name: Literal["Paris", "Rome"]


@pytest.mark.full
def test_real_weights_give_typed_values_and_a_forced_tool_loop_hits(smollm2_folder):
    question = [user("What is the capital of France?")]
    tools = [TOOL | {"parameters": {"type": "object", "properties": {}}, "strict": True}]
    with running(smollm2_folder) as server:
        chat = server.openai.chat.completions.parse(
            model="any", messages=question, response_format=City
        )
        response = server.openai.responses.parse(model="any", input=question, text_format=City)
        message = server.anthropic.messages.parse(
            model="any", messages=question, output_format=City, max_tokens=40
        )
        parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
        assert parsed == [City(name="Paris")] * 3
        history, known = [user("Weather?")], 0
        for name in APIS:
            api = APIS[name](server, stream=False)
            first = api.ask(history, tools=tools, force="weather")
            results = [*first.said, api.result(first.call_ids[0], name)]
            second = api.ask([*history, *results], tools=tools, force="weather", max_tokens=1)
            assert first.calls == [("weather", {})]
            assert first.cache["cached_tokens"] >= known
            assert (
                second.cache["cached_tokens"] >= first.cache["prompt_tokens"] + first.num_tokens - 1
            )
            known = first.cache["prompt_tokens"] - 1
