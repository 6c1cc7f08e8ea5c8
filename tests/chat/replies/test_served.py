"""Calls that stream, break off or come by channels, through each protocol's official client."""

import functools
import itertools
import json

import mlx.core as mx
import pytest
from mlx_lm import load
from tokenizers import AddedToken

from mlx_cache import CacheEngine
from mlx_cache.bench.tiny import tiny_tokenizer
from tests.chat.replies.support import TOOLS, in_full, real_template
from tests.server.protocols import APIS
from tests.server.support import ROUTES, events, running, user
from tests.support import ZOO, build

pytestmark = pytest.mark.slow

FUNCTIONS = [tool["function"] for tool in TOOLS]
LINES = [f'{at}: "Zürich" \\ 😀 </parameter> and </tool_call>, ' * 3 for at in range(4)]
TEXT = "".join(LINES)
OPEN, CLOSE = (
    "<tool_call>\n<function=write>\n<parameter=",
    "\n</parameter>\n</function>\n</tool_call>",
)
# The user's words are the prompt's last token, and choose the script.
XML_TEMPLATE = "{# <tool_call>\n<function= #}{{ tools | tojson }}{{ messages[-1].content }}"
XML_SCRIPTS = [
    ["long", f"{OPEN}count>\n10-20\n</parameter>\n<parameter=text>\n", *LINES, CLOSE],
    ["patch", f"{OPEN}input>\n", *LINES, CLOSE],
    [
        "twice",
        f"{OPEN}count>\n1{CLOSE}",
        "\n<tool_call>",
        "\n<function=write>\n",
        "<parameter=count>",
        f"2{CLOSE}",
    ],
    ["prose", "Write <tool_call>", " to call.", "\n<function=write>\n</function>"],
]
THINKING = ["<|channel|>analysis<|message|>", "I must write.", "<|end|><|start|>assistant to="]
CHANNEL_SCRIPTS = [
    [
        "Go.<|end|><|start|>assistant",
        *THINKING,
        "functions.write<|channel|>commentary json<|message|>",
        '{"count": 1}',
    ],
    ['ok"<|end|><|start|>assistant', "<|channel|>final<|message|>", "Written."],
]


def save_scripts(folder, template, scripts, end):
    """A model that follows each script from its first piece, and then writes its end token."""
    tokenizer, changes = tiny_tokenizer(template), {"vocab_size": 288, "tie_word_embeddings": False}
    pieces = [end, *itertools.chain(*scripts)]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.eos_token = end
    model = build("llama", **changes)
    embeddings = model.model.embed_tokens
    embeddings.weight = 1000 * mx.random.normal(embeddings.weight.shape)
    model.lm_head.weight = mx.zeros_like(model.lm_head.weight)
    # A script that comes back to one of its pieces has no end.
    scripts = [each if each[-1] in each[:-1] else [*each, end] for each in scripts]
    ids = list(map(tokenizer.convert_tokens_to_ids, scripts))
    for token, following in {pair for each in ids for pair in itertools.pairwise(each)}:
        model.lm_head.weight[following] += embeddings.weight[token] / 1000
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(ZOO["llama"]["config"] | changes))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def xml_server(tmp_path_factory):
    folder = save_scripts(tmp_path_factory.mktemp("xml"), XML_TEMPLATE, XML_SCRIPTS, "<eos>")
    with running(folder) as clients:
        yield clients


@pytest.fixture(scope="module")
def channel_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    with running(
        save_scripts(folder, real_template("gptoss"), CHANNEL_SCRIPTS, "<|call|>")
    ) as clients:
        yield clients


WHOLE, STREAMED = ([(name, form) for name in APIS] for form in ("whole", "streamed"))


@pytest.fixture(params=[*STREAMED, *in_full(*WHOLE)], ids="-".join)
def connect(request):
    name, form = request.param
    return functools.partial(APIS[name], stream=form == "streamed")


@pytest.mark.parametrize("connect", WHOLE + STREAMED, ids="-".join, indirect=True)
def test_an_argument_comes_whole_and_as_written(xml_server, connect):
    reply = connect(xml_server).ask("long", tools=FUNCTIONS)
    assert reply.calls == [("write", {"count": "10-20", "text": TEXT})]
    assert (reply.text, reply.ending) == ("", "calls")


def test_prose_about_the_tag_is_kept_and_a_call_without_it_is_found(xml_server, connect):
    reply = connect(xml_server).ask("prose", tools=FUNCTIONS)
    assert (reply.text, reply.calls) == ("Write <tool_call> to call.", [("write", {})])


def test_with_parallel_calls_off_the_second_is_not_generated(xml_server, connect):
    api = connect(xml_server)
    both = api.ask("twice", tools=FUNCTIONS)
    assert [arguments["count"] for _, arguments in both.calls] == [1, 2]
    one = {"parallel_tool_calls": False}
    if isinstance(api, APIS["messages"]):
        request = {"model": "x", "max_tokens": 9, "messages": [user("twice")]}
        request["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
        message = xml_server.anthropic.messages.create(**request)
        assert (len(message.content), message.usage.output_tokens) == (1, 2)
    else:
        first = api.ask("twice", tools=FUNCTIONS, **one)
        assert (first.calls, first.num_tokens, first.ending) == (both.calls[:1], 2, "calls")


def test_gpt_oss_finishes_a_tool_loop_and_reuses_all_that_it_wrote(channel_server, connect):
    api = connect(channel_server)
    ask = functools.partial(api.ask, tools=FUNCTIONS, cache_salt=f"{type(api)}{api.stream}")
    first = ask("Go.")
    assert (first.thinking, first.text, first.calls) == (
        "I must write.",
        "",
        [("write", {"count": 1})],
    )
    second = ask([user("Go."), *first.said, api.result(first.call_ids[0], "ok")])
    assert (second.text, second.ending) == ("Written.", "end")
    assert second.cache["cached_tokens"] == first.cache["prompt_tokens"] + first.num_tokens


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model that thinks in a circle, unless its thinking is closed for it."""
    template = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
    scripts = [["</think>", "Yes."], ["<think>", "Hm.", " So.", "Hm."]]
    return save_scripts(tmp_path_factory.mktemp("thinker"), template, scripts, "<eos>")


@pytest.mark.parametrize("has_draft_model", [False, *in_full(True)])
def test_at_its_budget_the_thinking_ends_and_the_model_answers(thinker, has_draft_model):
    flags = ["--thinking-budget", "3", *["--draft-model", thinker] * has_draft_model]
    with running(thinker, *flags) as server:
        for api in APIS.values():
            ask = functools.partial(api(server, stream=has_draft_model).ask, thinks=True)
            assert ask("Go", max_tokens=60).thinking == "Hm. So.Hm."
            budget = {"thinking": {"type": "enabled", "budget_tokens": 40}}
            for fields, text in [({}, "Yes."), ({"guided_choice": ["No."]}, "No.")]:
                reply = ask("Go", max_tokens=60, **budget, **fields)
                assert (reply.thinking, reply.ending) == ("Hm. So." * 20, "end")
                assert reply.text == text


def test_the_librarys_chat_obeys_a_budget_and_a_choice_while_it_drafts(thinker):
    engine, question = CacheEngine(*load(thinker)), [user("Hm. So." * 40)]
    reply = engine.chat(question, thinking_budget=41)
    assert (reply.thinking, reply.text) == ("Hm. So." * 20 + "Hm.", "Yes.")
    assert reply.reuse.drafted_tokens > 0
    reply = engine.chat(question, thinking_budget=0, guided_choice=["No."])
    assert (reply.thinking, reply.text, reply.parsed) == ("", "No.", None)


def pieces_of(name, response):
    found = events(response)
    if name == "chat":
        calls = [c for e in found for c in e["choices"][0]["delta"].get("tool_calls", ())]
        assert ["id" in call for call in calls] == [True] + [False] * (len(calls) - 1)
        return [call["function"]["arguments"] for call in calls]
    deltas = [e["delta"] for e in found if e["type"].endswith(("block_delta", ".delta"))]
    return [delta["partial_json"] for delta in deltas] if name == "messages" else deltas


@pytest.mark.parametrize("name", ROUTES)
def test_arguments_stream_as_they_are_written(xml_server, name):
    body = {"messages": [user("long")], "input": "long", "max_tokens": 9, "stream": True}
    pieces = pieces_of(name, xml_server.http("POST", ROUTES[name], body))
    assert len(pieces) > len(LINES)
    assert json.loads("".join(pieces)) == {"count": "10-20", "text": TEXT}


@pytest.mark.parametrize(("limit", "text"), [(9, TEXT), (3, "".join(LINES[:2]))])
def test_a_custom_tools_input_streams_too(xml_server, limit, text):
    request = {"model": "x", "input": "patch", "tools": [{"type": "custom", "name": "write"}]}
    found = list(
        xml_server.openai.responses.create(**request, max_output_tokens=limit, stream=True)
    )
    deltas = [e.delta for e in found if e.type == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 1
    assert "".join(deltas) == found[-1].response.output[0].input == text


def test_a_call_that_is_cut_short_is_taken_by_each_client_and_does_not_look_whole(xml_server):
    unfinished = json.dumps({"count": "10-20", "text": "".join(LINES[:2])}, ensure_ascii=False)[:-2]
    openai, request = xml_server.openai, {"model": "x", "messages": [user("long")], "max_tokens": 3}
    (choice,) = openai.chat.completions.create(**request).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (
        "length",
        unfinished,
    )
    chunks = openai.chat.completions.create(**request, stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(call.function.arguments for call in calls) == unfinished

    with xml_server.anthropic.messages.stream(**request) as reply:
        both = [reply.get_final_message(), xml_server.anthropic.messages.create(**request)]
    for message in both:
        assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"count": "10-20"})
    assert both[1].content[0].partial_json == unfinished

    with openai.responses.stream(model="x", input="long", max_output_tokens=3) as reply:
        found = list(reply)
    (item,) = found[-1].response.output
    assert (found[-1].type, item.status, item.arguments) == (
        "response.incomplete",
        "incomplete",
        unfinished,
    )
    assert "".join(e.delta for e in found if e.type.endswith(".delta")) == unfinished
