"""Every chat template that trl ships, but for those for training."""

import functools
import json
import re

import pytest

from mlx_cache.chat.prompts import read_chat
from mlx_cache.chat.requests.chat import function_tool, tool_call
from mlx_cache.chat.requests.options import Defaults
from mlx_cache.chat.requests.reading import read_prompt_turn
from mlx_cache.chat.templates.plain_tools import with_python_calls
from mlx_cache.errors import InputError
from tests.api.drivers import server_settings
from tests.chat.replies.support import real_template
from tests.chat.requests.support import said
from tests.chat.templates.histories import History
from tests.chat.templates.real import NAMES, template_of

# A chat that renders is never touched, and a repair keeps all text. With these templates, the two
# rules can make one turn differ from the one before it.
WANT_A_QUESTION = ("qwen3_5", "qwen3_6", "qwen3_8", "mistral")  # the blank one goes when one comes
DROP_A_LONE_RESULT = ("gemma", "cohere")  # which a later repair of something else brings back
QUESTION = said("user", "Hi")


@functools.cache
def chats_of(seed):
    return list(History(seed).chats())


def shown(name, *messages, **fields):
    template, turn = template_of(name), read_chat({"messages": list(messages), **fields})
    return template.render(template.adapt(turn.chat), template.settings(turn))


def extends(later, earlier):
    """The earlier turn's last message may have been joined by more."""
    kept = earlier["messages"][:-1]
    return later["tools"] == earlier["tools"] and later["messages"][: len(kept)] == kept


def is_excepted(name, earlier):
    roles = [message["role"] for message in earlier.messages]
    ids = {call["id"] for m in earlier.messages for call in m.get("tool_calls", ())}
    has_lone_result = any(m.get("tool_call_id", "") not in {*ids, ""} for m in earlier.messages)
    return (name.startswith(WANT_A_QUESTION) and "user" not in roles) or (
        name.startswith(DROP_A_LONE_RESULT) and has_lone_result
    )


@pytest.mark.parametrize("count", [6, pytest.param(300, marks=pytest.mark.full)])
def test_no_history_is_refused_and_a_repair_keeps_the_text_and_the_prefix(count):
    num_repaired = 0
    for at, name in enumerate(["nemo", *NAMES]):
        template = template_of(name)
        # With no field, its own defaults hold. A test apart would compile each template again.
        options = {"tokenize": False, "add_generation_prompt": True}
        stock = template.bare.apply_chat_template([QUESTION], **options)
        if QUESTION["content"] not in stock:  # a vision model's template may read only parts
            parts = QUESTION | {"content": [{"type": "text", "text": QUESTION["content"]}]}
            stock = template.bare.apply_chat_template([parts], **options)
        assert shown(name, QUESTION) == stock, name
        for seed in range(at, at + count):
            earlier = None
            for given in chats_of(seed):
                chat = template.adapt(given)
                own = template.probe(chat, {})
                text, rendered = template.render(chat, {}), template.last
                words = re.findall(r"w\d+w", json.dumps(given.messages))
                lost = {word for word in words if word not in text}
                assert text == own if own else not lost - dropped(template, chat), (name, seed)
                num_repaired += not own
                if earlier and extends(chat.request(), earlier[0].request()):
                    assert extends(rendered, earlier[1]) or is_excepted(name, earlier[0]), (
                        name,
                        seed,
                    )
                earlier = chat, rendered
    assert num_repaired > 10 * count


def dropped(template, chat):
    """Some templates never show the text beside a call, and Llama 3's no call that comes first."""
    calling = [message for message in chat.messages if message.get("tool_calls")]
    question, call, result = map(template.traits.message, ("user", "call", "tool"))
    call["content"] = [{"type": "text", "text": "beside"}]
    if "beside" in template.traits.render([question, call, result]):
        return set()
    return set(re.findall(r"w\d+w", json.dumps([message["content"] for message in calling])))


def test_each_repair_is_the_least_that_will_do():
    assert "user\nOne\n\nTwo<end_of_turn>" in shown(
        "gemma3", said("user", "One"), said("user", "Two")
    )
    call = {"role": "assistant", "tool_calls": [tool_call("call_" + "a" * 24, "f", "{}")]}
    result = said("tool", "ok") | {"tool_call_id": call["tool_calls"][0]["id"]}
    assert re.search(r" (\w{9})\)\n\[ok \1\]", shown("nemo", QUESTION, call, result))
    compacted = shown("qwen3_6", said("system", "So far"), call, result)
    assert "So far<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant" in compacted

    fine = {"type": "string", "description": "fine"}
    tool = function_tool("f", "", {"type": "object", "properties": {"a": fine}})
    expected = shown("gptoss", QUESTION, tools=[tool])
    del tool["function"]["description"]
    assert shown("gptoss", QUESTION, tools=[tool]) == expected
    tool["function"]["parameters"]["properties"]["n"] = {"enum": [1, 2], "default": 1}
    added = 'a?: string,\n// {"enum": [1, 2], "default": 1}\nn?: any,\n'
    assert shown("gptoss", QUESTION, tools=[tool]) == expected.replace("a?: string,\n", added)


def test_a_call_with_no_function_around_it_is_written_into_the_text():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"a": 1}'}]}
    assert "[f(a=1)]" in with_python_calls(read_chat([call]).chat.messages[0])["content"][1]["text"]


def test_a_mistake_that_is_not_in_the_history_is_still_named():
    with pytest.raises(InputError, match="Unexpected reasoning effort lots"):
        shown("qwen3_8", QUESTION, chat_template_kwargs={"reasoning_effort": "lots"})


def level(effort):
    return {"reasoning_effort": effort}


@pytest.mark.parametrize(
    ("name", "asked", "own"),
    [
        ("gptoss", "high", level("high")),
        ("gptoss", "max", level("high")),
        ("gptoss", "none", level("low")),
        ("gptoss", "a new one", {}),
        ("qwen3_8", "low", level("low")),
        ("qwen3_8", "high", level("xhigh")),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("glm5_2", "low", level("high")),
        ("glm5_3", "minimal", level("low")),
        ("inkling", "xhigh", level("max")),
        ("mistral_medium_3_5", "minimal", level("high")),
        ("mistral_medium_3_5", "a new one", level("high")),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("nemotron_3_ultra", "low", {"medium_effort": True}),
        ("nemotron_3_ultra", "high", {}),
        ("deepseekv3_v5", "low", {"thinking": True}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, asked, own):
    options = {"tokenize": False, "add_generation_prompt": True}
    expected = template_of(name).bare.apply_chat_template([QUESTION], **options, **own)
    effort = {"effort": asked}
    for fields in (level(asked), {"reasoning": effort}, {"output_config": effort}):
        assert shown(name, QUESTION, **fields) == expected


def test_every_template_with_levels_obeys_the_lowest_and_the_highest():
    names = [n for n in NAMES if re.search("_effort|reasoning_strength", real_template(n))]
    assert len(names) > 20
    for name in names:
        assert shown(name, QUESTION, **level("none")) != shown(name, QUESTION, **level("max"))


def test_a_requests_variable_outranks_its_effort_and_that_outranks_a_flags_variable():
    def chosen(**fields):
        defaults = Defaults(template_settings=level("medium"))
        turn = read_prompt_turn({"messages": [QUESTION], **fields}, defaults)
        return template_of("gptoss").settings(turn)["reasoning_effort"]

    assert (chosen(), chosen(**level("low"))) == ("medium", "low")
    assert chosen(**level("low"), chat_template_kwargs=level("high")) == "high"


def test_every_switch_that_keeps_thinking_is_found():
    call = {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [tool_call("1", "f", "{}")]}
    history = [QUESTION, call, said("tool", "ok") | {"tool_call_id": "1"}, said("assistant", "So")]
    defaults = server_settings("m", "--keep-thinking").defaults
    turn = read_prompt_turn({"messages": [*history, QUESTION]}, defaults)
    switch = "(preserve|clear|drop|past|history)_thinking"
    names = {name for name in NAMES if re.search(switch, real_template(name))}
    for name in sorted(names - {"lfm2_v3"}):  # which has no field for thinking, or for calls
        template = template_of(name)
        assert "Hmm." in template.render(template.adapt(turn.chat), template.settings(turn)), name
