"""Every chat template in trl: what it writes is parsed back, a call can be forced, and handing a
reply back extends the prompt. The oracle is the template's own rendering."""

import fnmatch
import random
import re

import pytest

from mlx_cache.chat.requests.chat import tool_call
from tests.chat.replies.grammars.support import model_of, tool, turn_of
from tests.chat.replies.support import PROPERTIES, TOOLS, TYPES, in_full
from tests.chat.templates.real import NAMES

# One template of each family that the grammars' own tests leave out.
OTHER_FAMILIES = ["deepseekv4_1_flash", "inkling", "laguna", "lfm2_2_5", "mistral_medium_3_5"]
OTHER_FAMILIES += ["muse_spark", "olmo3_instruct", "smollm2"]

# The exceptions, each with what the template itself does.
ONE_CALL = ["gptoss", "llama3_1", "llama3_2"]  # it takes one call in a message
# It drops the text beside calls, or puts it after them.
NO_TEXT_BEFORE_CALLS = [*ONE_CALL, "*gemma4*", "diffusion_gemma", "lfm2_2_5_vl_v2", "muse_glimmer*"]
# It opens the thinking but has no place for it in a history, so the next turn parts there.
DROPS_THINKING = ["deepseek_r1_distill", "deepseekv3", "olmo3_think*"]
# It prints a list as Python does, where the grammar allows only JSON.
PYTHON_LISTS = ["qwen3_coder_v2", "lfm2", "lfm2_v3", "lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"]
CANNOT_SHOW = {
    r"[\\'\"]": ["lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"],  # it escapes nothing in a string
    "</think>": ["deepseek_r1*", "deepseekv3*", "lfm2_v3"],  # it cuts a reply off before that
    r"<\|": ["muse_spark*"],  # it breaks up whatever looks like a special token
}

PROSE = ["word", "Zürich", "😀", " ", "\n", '"', "\\", "{", "}", "<", "<b>", ", ", "'", "null", "7"]
PROSE += ["<tool_call> is", "</tool_call>", "<|tool_call> is", "<function=x> is"]
VALUES = [*PROSE, "</parameter>.", "</function>", "</arg_value>.", "<tool_call|>", "\t", "  "]
VALUES += ["<parameter=x>.", "<arg_value>", '", "', '"}}', "\\u00e9", "\n\n", "[f(1)]", ")]", "x="]
VALUES += ["</atem:parameter>.", "</function_calls>", "&amp;", "</think>"]


def among(name, patterns):
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def words(chance, pieces, most=8):
    return "".join(chance.choices(pieces, k=chance.randrange(most)))


def value(chance, kind, pieces):
    match kind:
        case "string":
            return words(chance, pieces, chance.choice([3, 40]))
        case "array":
            kinds = chance.choices([*TYPES.values()], k=chance.randrange(3))
            return [value(chance, each, pieces) for each in kinds]
        case "object":
            return arguments(chance, 2, pieces)
    choices = {"integer": [0, -12, 2**70], "number": [0.5, -1e-07, 3], "boolean": [True, False]}
    return chance.choice(choices[kind])


def arguments(chance, most, pieces):
    keys = sorted(chance.sample(list(TYPES), chance.randrange(most + 1)))  # some templates sort
    return {key: value(chance, TYPES[key], pieces) for key in keys}


def random_reply(chance, name, num_calls):
    banned = [pattern for pattern, names in CANNOT_SHOW.items() if among(name, names)]
    prose, pieces = (
        [piece for piece in each if not any(re.search(pattern, piece) for pattern in banned)]
        for each in (PROSE, VALUES)
    )
    called = chance.choices([each["function"]["name"] for each in TOOLS], k=num_calls)
    calls = [
        tool_call(f"call0000{at}", each, arguments(chance, 4, pieces))
        for at, each in enumerate(called)
    ]
    has_text = not calls or (not among(name, NO_TEXT_BEFORE_CALLS) and chance.random() < 0.5)
    return {
        "role": "assistant",
        "content": f"A{words(chance, prose)}." if has_text else "",
        "reasoning": f"Hm{words(chance, prose)}.",
        "tool_calls": calls,
    }


def results(reply):
    return [{"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in reply["tool_calls"]]


def as_written(model, turn, reply):
    """Return what the model writes for the reply, and whether its thinking is in that."""
    prompt, following = model.prompt(turn), model.prompt(turn, reply, *results(reply))
    start = re.sub(r"<think>\n?$", "", prompt)
    assert following.startswith(start)
    text = re.split(
        "|".join(map(re.escape, [*model.ends, "<|assistant|>"])), following[len(start) :]
    )[0]
    opening = prompt[len(start) :]
    if opening and reply["reasoning"] not in text:  # the model thinks, and the template forgets it
        text = re.sub(r"^(<think>)?\s*</think>\s*", "", text)
        return f"{reply['reasoning']}</think>{text}", True
    return text.removeprefix(opening), reply["reasoning"] in text


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seeds", [(0, 2), *in_full(range(60))])
def test_a_random_reply_comes_back_and_the_next_prompt_extends_it(name, seeds):
    model, turn = model_of(name), turn_of(*TOOLS)
    for seed in seeds:
        chance = random.Random(f"{name}{seed}")
        reply = random_reply(chance, name, min(seed % 4, 1 if among(name, ONE_CALL) else 3))
        written, has_thinking = as_written(model, turn, reply)
        found = model.read(turn, written)
        assert (found.thinking, found.text) == (reply["reasoning"] * has_thinking, reply["content"])
        assert found.calls == [tuple(call["function"].values()) for call in reply["tool_calls"]]
        if found.calls:
            following = model.prompt(turn, found.message, *results(found.message))
            is_extended = following.startswith(model.prompt(turn) + written)
            assert is_extended != among(name, DROPS_THINKING)


@pytest.mark.parametrize("name", NAMES)
def test_a_call_can_be_forced_and_is_held_to_its_schema(name):
    model, turn = model_of(name), assert_held_to_its_schema(name, "required")
    text, _ = as_written(model, turn, random_reply(random.Random(0), name, 0))
    assert not model.accepts(turn, text)


@pytest.mark.parametrize("name", [*OTHER_FAMILIES, *in_full(*sorted({*NAMES} - {*OTHER_FAMILIES}))])
def test_a_strict_call_that_is_not_forced_is_held_to_its_schema(name):
    assert_held_to_its_schema(name, "auto")


def assert_held_to_its_schema(name, choice):
    """Return the turn for which it holds."""
    schema = {"type": "object", "properties": PROPERTIES, "required": ["count"]}
    schema["properties"] = {key: PROPERTIES[key] for key in sorted(PROPERTIES)}
    model, strict = model_of(name), tool("write", schema, strict=True)
    lines = [1, 2] if among(name, PYTHON_LISTS) else ["a", None]
    good = {"count": 7, "force": True, "lines": lines, "text": " b\n"}

    def written(*calls):
        made = [tool_call(f"call0000{at}", "write", each) for at, each in enumerate(calls)]
        reply = {"role": "assistant", "reasoning": "Hm.", "tool_calls": made}
        return as_written(model, turn_of(strict), reply)[0]

    calls = [good, {"count": 0}][: 1 if among(name, ONE_CALL) else 2]
    turn = turn_of(strict, tool_choice=choice)
    assert model.accepts(turn, written(*calls))
    assert not model.accepts(turn, written({"count": "seven"}))
    return turn


@pytest.mark.parametrize("name", ONE_CALL)
def test_a_template_that_takes_one_call_a_message_shows_each_with_its_result(name):
    calls = [tool_call(path, "write", {"path": path}) for path in ("first", "second")]
    answers = [
        {"role": "tool", "tool_call_id": p, "content": f"{p} ok"} for p in ("second", "first")
    ]
    text = model_of(name).prompt(
        turn_of(*TOOLS), {"role": "assistant", "tool_calls": calls}, *answers
    )
    places = [text.index(each) for each in ('"first"', "first ok", '"second"', "second ok")]
    assert places == sorted(places)


@pytest.mark.parametrize("name", ["lfm2", "lfm2_v3"])
def test_calls_that_a_template_would_drop_are_shown_as_the_model_writes_them(name):
    calls = [tool_call("a", "write", {"path": 'a"b', "force": True}), tool_call("b", "write", {})]
    reply = {"role": "assistant", "content": "So.", "tool_calls": calls}
    shown = 'So.<|tool_call_start|>[write(path="a\\"b", force=True), write()]<|tool_call_end|>'
    assert shown in model_of(name).prompt(turn_of(*TOOLS), reply, *results(reply))
