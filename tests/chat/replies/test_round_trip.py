"""What a real template writes is parsed back, and handing it back extends the prompt."""

import random

import pytest

from mlx_cache.chat.requests.chat import Chat, tool_call
from mlx_cache.chat.templates.template import ChatTemplate
from tests.chat.replies.support import TOOLS, TYPES, cut, parse, tokenizer_of
from tests.server.support import user

# Each template's end of a turn, after calls and after text.
CHATML = ("<|im_end|>", "<|im_end|>")
ENDS = {
    **dict.fromkeys(["qwen3", "qwen3_5_think", "qwen3_coder", "smollm2"], CHATML),
    **dict.fromkeys(["glm4moe", "glm4_7"], ("<|observation|>", "<|user|>")),
    **dict.fromkeys(["llama3_1", "llama3_2"], ("<|eot_id|>", "<|eot_id|>")),
    "gptoss": ("<|call|>", "<|end|>"),
    "gemma4": ("<|tool_response>", "<turn|>"),
}
WITHOUT_THINKING = ("qwen3_coder", "smollm2", "llama3_1", "llama3_2")
ONE_CALL = ("gptoss", "llama3_1", "llama3_2")
NO_TEXT_BEFORE_CALLS = (*ONE_CALL, "gemma4")
PROSE = ["word", "Zürich", "😀", " ", "\n", '"', "\\", "{", "}", "<", "<b>", ", ", "'", "null", "7"]
PROSE += ["<tool_call> is", "</tool_call>", "<|tool_call> is", "<function=x> is"]
VALUES = [*PROSE, "</parameter>.", "</function>", "</arg_value>.", "<tool_call|>", "</think>", "\t"]
VALUES += ["<parameter=x>.", "<arg_value>", '", "', '"}}', "\\u00e9", "\n\n"]


def words(random, pieces, most=12):
    return "".join(random.choices(pieces, k=random.randrange(most)))


def value(random, kind):
    match kind:
        case "string":
            return words(random, VALUES, random.choice([3, 60]))
        case "array":
            return [
                value(random, k) for k in random.choices([*TYPES.values()], k=random.randrange(3))
            ]
        case "object":
            return arguments(random, 2)
    choices = {"integer": [0, -12, 2**70], "number": [0.5, -1e-07, 3], "boolean": [True, False]}
    return random.choice(choices[kind])


def arguments(random, most):
    keys = sorted(random.sample(list(TYPES), random.randrange(most + 1)))  # as Gemma 4 has them
    return {key: value(random, TYPES[key]) for key in keys}


def random_reply(random, name):
    count = random.randrange(2 if name in ONE_CALL else 4)
    names = random.choices([tool["function"]["name"] for tool in TOOLS], k=count)
    calls = [tool_call(f"id{at}", each, arguments(random, 4)) for at, each in enumerate(names)]
    has_text = not calls or (name not in NO_TEXT_BEFORE_CALLS and random.random() < 0.5)
    thinks = calls and name not in WITHOUT_THINKING  # a template drops that of a last answer
    return {
        "role": "assistant",
        "content": f"A{words(random, PROSE)}." if has_text else "",
        "reasoning": f"B{words(random, PROSE)}." if thinks else "",
        "tool_calls": calls,
    }


def prompt_after(template, *messages):
    chat = Chat.of({"messages": [user("Go."), *messages], "tools": TOOLS})
    return template.render(template.adapt(chat), {"enable_thinking": True})


def results(reply):
    return [{"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in reply["tool_calls"]]


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("count", [25, pytest.param(300, marks=pytest.mark.full)])
def test_a_random_reply_comes_back_and_the_next_prompt_extends_it(name, count):
    tokenizer = tokenizer_of(name)
    template = ChatTemplate(tokenizer)
    prompt = prompt_after(template)
    thinks = prompt.rstrip().endswith("<think>")
    for chance in map(random.Random, range(count)):
        reply = random_reply(chance, name)
        following = prompt_after(template, reply, *results(reply) or [user("More.")])
        # The history has no thinking before an answer, so it lacks the marker that opens it too.
        start = (
            prompt
            if reply["tool_calls"]
            else prompt.removesuffix("<think>\n").removesuffix("<think>")
        )
        assert following.startswith(start)
        written = following[len(start) :].partition(ENDS[name][not reply["tool_calls"]])[0]
        found = parse(
            tokenizer,
            cut(written, chance),
            thinks=thinks and (start == prompt or written.startswith("</think>")),
        )
        assert (found.thinking.strip(), found.text.strip()) == (
            reply["reasoning"],
            reply["content"],
        )
        assert found.calls == [tuple(call["function"].values()) for call in reply["tool_calls"]]
        if reply["tool_calls"]:
            assert prompt_after(template, found.message, *results(found.message)) == following


@pytest.mark.parametrize("name", ONE_CALL)
def test_a_template_that_takes_one_call_a_message_shows_each_with_its_result(name):
    calls = [tool_call(path, "write", {"path": path}) for path in ("first", "second")]
    answers = [
        {"role": "tool", "tool_call_id": p, "content": f"{p} ok"} for p in ("second", "first")
    ]
    reply = {"role": "assistant", "tool_calls": calls}
    text = prompt_after(ChatTemplate(tokenizer_of(name)), reply, *answers)
    places = [text.index(each) for each in ('"first"', "first ok", '"second"', "second ok")]
    assert places == sorted(places)
