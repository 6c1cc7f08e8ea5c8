"""The official clients against each protocol."""

import json
import logging
import time

import anthropic
import openai
import pytest

from mlx_cache.engine.decoding import BatchDecoder
from mlx_cache.server import replying
from tests import zoo
from tests.server.protocols import APIS
from tests.server.support import (
    ANSWER,
    ROUTES,
    SCHEMA,
    SYSTEM,
    THOUGHT,
    events,
    running,
    system,
    user,
)

pytestmark = pytest.mark.slow

ARGUMENTS = {"city": "Zürich", "input": "x"}
ABOUT = {"name": "weather", "description": "Now."}
RESULT_TOKENS = len("tool\nsun") + 3  # and its two markers, and the one that opens the reply
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
BODIES = {
    "chat": {"messages": [user("Weather?")], "max_tokens": 9},
    "messages": {"messages": [user("Weather?")], "max_tokens": 9},
    "responses": {"input": "Weather?", "max_output_tokens": 9},
}


@pytest.mark.parametrize("stream", [True, False])
def test_anthropics_client_finishes_a_tool_loop_and_prefills_only_the_result(server, stream):
    def ask(messages, request_id):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={request_id};"
        request = {
            "model": "claude-of-any-name",
            "max_tokens": 50,
            "system": [{"type": "text", "text": text} for text in (header, SYSTEM)],
            "tools": [ABOUT | {"input_schema": SCHEMA}],
            "messages": messages,
        }
        if not stream:
            return server.anthropic.beta.messages.create(**request)
        with server.anthropic.messages.stream(**request) as reply:
            return reply.get_final_message()

    first = ask([user("Weather?")], 1)
    thinking, call = first.content
    assert (thinking.thinking, call.name, call.input) == (THOUGHT, "weather", ARGUMENTS)
    assert (first.stop_reason, first.usage.cache_read_input_tokens) == ("tool_use", 0)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
    reply = {"role": "assistant", "content": first.content}
    second = ask([user("Weather?"), reply, user([result])], 2)
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    assert second.usage.input_tokens == RESULT_TOKENS
    assert (
        second.usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens
    )


@pytest.mark.parametrize("stream", [True, False])
def test_openais_client_finishes_a_tool_loop_through_responses(server, stream):
    def ask(items):
        tool = {"type": "function", **ABOUT, "parameters": SCHEMA, "strict": False}
        request = {"model": "gpt-5", "instructions": SYSTEM, "tools": [tool], "input": items}
        request |= {"store": False, "include": ["reasoning.encrypted_content"]}
        if not stream:
            return server.openai.responses.create(**request)
        with server.openai.responses.stream(**request) as reply:
            deltas = [event.delta for event in reply if event.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.get_final_response().output_text
            return reply.get_final_response()

    first = ask("Weather?")
    thinking, call = first.output
    assert (thinking.content[0].text, call.name) == (THOUGHT, "weather")
    assert json.loads(call.arguments) == ARGUMENTS
    assert first.usage.output_tokens_details.reasoning_tokens == 2
    handed_back = [
        {"type": "reasoning", "summary": [], "encrypted_content": thinking.encrypted_content},
        call.to_dict() | {"arguments": json.dumps(ARGUMENTS, separators=(",", ":"))},
        {"type": "function_call_output", "call_id": call.call_id, "output": "sun"},
    ]
    second = ask([user("Weather?"), *handed_back])
    assert (second.output_text, second.status) == (ANSWER, "completed")
    cached = second.usage.input_tokens_details.cached_tokens
    assert cached == first.usage.total_tokens == second.usage.input_tokens - RESULT_TOKENS
    assert second.cache["cached_tokens"] == cached


def test_openais_client_finishes_a_streamed_tool_loop_through_chat_completions(server):
    tools = [{"type": "function", "function": about} for about in (ABOUT, {"name": "clock"})]

    def ask(messages, tools, **options):
        request = {"model": "default_model", "messages": messages, "tools": tools, **options}
        with server.openai.chat.completions.stream(**request) as reply:
            chunks = [event.chunk.to_dict() for event in reply if event.type == "chunk"]
            assert ["cache" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
            return reply.get_final_completion().choices[0].message, chunks[-1]

    message, last = ask([user("Weather?")], tools, stream_options={"include_usage": True})
    assert message.reasoning == THOUGHT
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sun"}
    answer, final = ask([user("Weather?"), message.to_dict(), result], tools[::-1], store=False)
    assert answer.content == ANSWER
    assert final["cache"]["cached_tokens"] == last["usage"]["total_tokens"]


def test_a_chat_has_the_same_tokens_through_each_protocol_and_count_tokens_counts_them(server):
    late = {"role": "system", "content": "Be brief."}
    turns = [user("Hi"), {"role": "assistant", "content": "Yes?"}, late, user("Weather?")]
    chat = server.chat(
        [system(), *turns], tools=[{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
    )
    request = {"model": "x", "system": SYSTEM, "messages": turns}
    request["tools"] = [ABOUT | {"input_schema": SCHEMA}]
    length = server.anthropic.messages.count_tokens(**request).input_tokens
    assert length == chat["prompt_tokens"]
    message = server.anthropic.messages.create(max_tokens=1, **request)
    response = server.openai.responses.create(
        model="x",
        instructions=SYSTEM,
        input=[each | {"role": "developer"} if each is late else each for each in turns],
        tools=[{"type": "function", **ABOUT, "parameters": SCHEMA}],
    )
    assert message.cache["cached_tokens"] == response.cache["cached_tokens"] == length - 1


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({"stop_sequences": ["no", "unny."]}, "It is s", "stop_sequence", "unny."),
        ({"stop_sequences": ["sunset", "day!!"]}, ANSWER, "end_turn", None),
        ({"max_tokens": 2}, "It is sunny. Good", "max_tokens", None),
        ({"max_tokens": 0}, None, "max_tokens", None),
    ],
)
def test_a_message_says_why_it_stopped(server, options, text, reason, sequence):
    request = {"model": "x", **BODIES["messages"], "thinking": {"type": "disabled"}, **options}
    with server.anthropic.messages.stream(**request) as reply:
        both = [reply.get_final_message(), server.anthropic.messages.create(**request)]
    for message in both:
        found = [block.text for block in message.content], message.stop_reason
        assert (*found, message.stop_sequence) == ([text] if text else [], reason, sequence)


def test_a_response_that_is_cut_short_is_incomplete(server):
    request = {"model": "x", "input": "Hi", "max_output_tokens": 1, "reasoning": {"effort": "none"}}
    *_, last = server.openai.responses.create(stream=True, **request)
    assert (last.type, last.response.output_text) == ("response.incomplete", "It is sun")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_a_custom_tool_gets_its_text(server):
    tool = {"type": "custom", **ABOUT}
    with server.openai.responses.stream(model="x", input="Hi", tools=[tool]) as reply:
        call = reply.get_final_response().output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "weather", "x")


def test_a_mark_is_a_place_to_resume(server):
    def ask(tail, **mark):
        blocks = [{"type": "text", "text": SYSTEM * 3, **mark}, {"type": "text", "text": tail * 99}]
        request = {"model": "x", "max_tokens": 1, "system": blocks, "messages": [user("Hi")]}
        return server.anthropic.messages.create(**request, extra_body={"cache_salt": str(mark)})

    for mark, expected in [
        ({}, 0),
        ({"cache_control": {"type": "ephemeral"}}, 8 + 3 * len(SYSTEM)),
    ]:
        ask("a", **mark)
        assert ask("b", **mark).usage.cache_read_input_tokens == expected


IMAGE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
REFUSED = [
    ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305"),
    ("messages", {"tool_choice": {"type": "any"}, "tools": []}, "no tool to call"),
    ("messages", {"tool_choice": {"type": "tool", "name": "x"}}, "'x', which is not among"),
    ("messages", {"tool_choice": {"type": "tool"}}, "does not name a tool"),
    ("messages", {"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
    ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
    ("messages", {"max_tokens": None}, "max_tokens is missing"),
    ("messages", {"max_tokens": -2, "stream": True}, "max_tokens"),
    ("responses", {"conversation": "conv_1"}, "conversation"),
    ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
    ("responses", {"text": {"format": {"type": "grammar"}}}, "text.format"),
    ("responses", {"tool_choice": "always"}, "tool_choice"),
    ("responses", {"tool_choice": {"type": "web_search"}}, "does not name a tool"),
    ("responses", {"tool_choice": {"type": "allowed_tools"}}, "must list the allowed tools"),
    ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
    ("responses", {"input": [5]}, "expected an object"),
    ("responses", {"temperature": 1, "top_k": 9999, "stream": True}, "top_k"),
]


def test_what_cannot_be_done_gets_a_400_that_names_it_in_the_protocols_shape(server):
    for name, change, cause in REFUSED:
        library = anthropic if name == "messages" else openai
        client = getattr(server, library.__name__)
        path = ROUTES[name] if name == "messages" else "/responses"
        body = json.dumps(BODIES[name] | change).encode()
        with pytest.raises(library.BadRequestError, match=cause) as raised:
            client.post(path, cast_to=object, content=body)
        error = raised.value.body["error"] if name == "messages" else raised.value.body
        assert error["type"] == "invalid_request_error"
    assert server.chat([user("Hi")])["prompt_tokens"] == 10


def test_a_malformed_body_gets_a_400_and_a_huge_one_a_413(server):
    chat = BODIES["chat"]
    changes = [
        *({"messages": each} for each in (None, "Hi", [], [5], [{}], [user(5)], [user([5])])),
        *({name: 5} for name in ("tools", "stop", "cache_salt", "cache_store", "draft_model")),
        *({"stop": [5]}, {"seed": -2}, {"logit_bias": {"1": None}}, {"chat_template_kwargs": [1]}),
    ]
    garbage = [b"", b"{", b"[]", b"\xff\xff{}", b"[" * 10**5, b'{"temperature": NaN}']
    paths = [*ROUTES.values(), "/v1/completions", "/v1/messages/count_tokens", "/cache/warm"]
    cases = [(ROUTES["chat"], chat | change) for change in changes]
    for path, body in cases + [(path, body) for path in paths for body in [*garbage, {}]]:
        response = server.http("POST", path, body)
        assert (response.status, "error" in json.loads(response.text)) == (400, True), (path, body)
    for path in paths:
        assert server.http("POST", path, headers={"Content-Length": "-1"}).status == 400
        response = server.http("POST", path, headers={"Content-Length": str(2**26 + 1)})
        assert (response.status, "67,108,864 bytes" in response.text) == (413, True)
    assert server.chat([user("Hi")])["prompt_tokens"] == 10


@pytest.mark.parametrize("name", zoo.by_default(ROUTES, "messages"))
def test_a_stream_is_kept_alive_inside_a_long_step_and_a_failed_batch_costs_one_request(
    scripted, name, monkeypatch
):
    def stall_and_fail(self, max_width):
        time.sleep(0.3)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(replying, "KEEP_ALIVE_S", 0.02)
    with running(scripted) as server:
        with monkeypatch.context() as patch:
            patch.setattr(BatchDecoder, "step", stall_and_fail)
            streamed = server.http("POST", ROUTES[name], BODIES[name] | {"stream": True})
            plain = server.http("POST", ROUTES[name], BODIES[name])
        sign = {
            "chat": ": keepalive",
            "messages": "event: ping",
            "responses": "event: response.in_",
        }
        assert streamed.text.count(sign[name]) > 2
        last = events(streamed)[-1]
        assert last.get("response", last)["error"]["message"] == "out of memory"
        assert (plain.status, "out of memory" in plain.text) == (500, True)
        assert ANSWER in server.http("POST", ROUTES[name], BODIES[name] | NO_THINKING).text


def test_what_mlx_lms_own_server_takes_is_taken(server):
    result = {"role": "tool", "content": 42, "tool_calls": ""}
    for change in [
        *({"stop": each} for each in ([""], ["x", ""], False)),
        *({"tools": {}}, {"chat_template_kwargs": ""}, {"stream_options": {"include_usage": 1}}),
        *({"logit_bias": {"5": -float("inf"), "-1": 1}}, {"messages": [user("Hi"), result]}),
    ]:
        assert server.chat(**BODIES["chat"] | change)["prompt_tokens"]


def test_a_tools_result_that_the_model_cannot_read_does_not_end_the_session(server):
    blocks = [
        {"type": "image", "source": IMAGE},
        {"type": "document", "source": IMAGE},
        {"type": "tool_reference", "tool_name": "weather"},
        {"type": "text", "text": "cut \ud83d"},
    ]
    messages = [user([{"type": "tool_result", "tool_use_id": "1", "content": blocks}])]
    reply = server.call("POST", ROUTES["messages"], {"messages": messages, "max_tokens": 9})
    assert reply["content"][0]["text"] == ANSWER
    notes = "".join(
        f"[{kind} omitted: this model cannot read it]" for kind in ("image", "document")
    )
    assert reply["cache"]["prompt_tokens"] == len(f"tool\n{notes}\n\nweather\n\ncut ?") + 3


def test_a_private_requests_text_is_never_logged(server, caplog):
    with caplog.at_level(logging.DEBUG):
        server.chat([user("A secret")], cache_salt="pepper")
        server.chat([user("A secret")], cache_store=False)
        assert not any(text in caplog.text for text in ("secret", "pepper", THOUGHT))
        server.chat([user("No secret")])
        assert "secret" in caplog.text


def test_a_question_that_mentions_the_thinking_marker_does_not_make_the_answer_thinking(server):
    reply = APIS["chat"](server, stream=False).ask("What does <think> mean?")
    assert (reply.thinking, reply.text) == ("", ANSWER)
