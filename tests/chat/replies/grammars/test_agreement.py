"""The grammar lets the model write a text, and the parser reads that text as it was meant."""

import json
import random
import re

import pytest

from mlx_cache.chat.errors import FieldError
from mlx_cache.chat.replies.events import ToolCall
from tests.chat.replies.grammars.support import FORMATS, as_answer, model_of, tool, turn_of
from tests.chat.replies.support import glm, in_full, tagged_json, xml

TAGGED = ["qwen3_coder", "glm4_7", *in_full("qwen3_5_think", "glm4moe")]
THINKERS = ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "gemma4_v10"]
STRING, LONG = {"type": "string"}, "A line of a file. " * 10


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMA = having(text=STRING, n={"type": "integer"})
LOOSE, STRICT = tool("write", SCHEMA), tool("write", SCHEMA, strict=True)
GOOD = {"text": "x", "n": 1}


def read(name, turn, text):
    model = model_of(name)
    assert model.grammar(turn) is None or model.accepts(turn, text), text
    return model.read(turn, text)


def written(name, *calls):
    """Without any thinking."""
    thinking = "Hm." if name in THINKERS else ""
    text = model_of(name).written(turn_of(LOOSE), calls, thinking)
    text = re.split(r"Hm\.\s*(?:</think>|<channel\|>)", text, maxsplit=1)[-1]
    text = text.removeprefix("<think></think>")
    return text if name == "gptoss" else text.lstrip()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tools", [[LOOSE], *in_full([])])
def test_a_call_or_a_marker_that_typed_json_quotes_stays_in_it(name, tools):
    quotes = ["<tool_call>{'name':'write','arguments':{}}</tool_call>", glm(), "<function=write>"]
    quotes += ["</function>", "<|tool_call>call:write{}<tool_call|>", "[TOOL_CALLS]write[ARGS]{}"]
    quotes += ["<|end|><|start|><|call|>", "</think><think>", "<channel|><|channel>thought"]
    answer = json.dumps({"a": " ".join(quotes)})
    turn = turn_of(*tools, schema=having(a=STRING))
    found = read(name, turn, as_answer(name, f"§{answer}§"))
    assert (found.text.strip(), found.calls) == (answer, [])


def test_llamas_typed_json_is_a_call_only_if_it_fits_the_tool():
    turn = turn_of(LOOSE, schema={"type": "object"})
    for more in ({"parameters": {"zzz": 1}}, {"parameters": GOOD | {"text": LONG}, "score": 3}):
        text = json.dumps({"name": "write"} | more)
        assert read("llama3_1", turn, text).gist == ("", text, [], [])
    assert read("llama3_1", turn, written("llama3_1", ("write", GOOD))).calls == [("write", GOOD)]


@pytest.mark.parametrize("name", ["qwen3_coder", *in_full("glm4_7")])
def test_a_string_that_looks_like_another_type_stays_a_string(name):
    optional, either = {"anyOf": [STRING, {"type": "null"}]}, {"type": ["string", "number"]}
    cases = [(optional, value) for value in ("none", "NULL", " null", None)]
    cases += [(either, value) for value in ("007", "+7", "1e3", "1.50", " 7", 7, 1.5)]
    cases += [({"enum": ["1.0", "2", "None", 3, None]}, v) for v in ("1.0", "2", "None", 3)]
    cases += [({"type": ["string", "integer"], "minimum": 10}, value) for value in ("5", 15)]
    cases += [({"type": ["string", "boolean"]}, value) for value in ("TRUE", True)]
    cases += [({"type": ["string", "array"], "items": STRING}, v) for v in ("[1]", ["a"])]
    for schema, value in cases:
        for strict in (False, True):
            turn = turn_of(tool("write", having(x=schema), strict=strict))
            found = read(name, turn, as_answer(name, written(name, ("write", {"x": value}))))
            assert found.written == [("write", json.dumps({"x": value}))]


def test_a_word_without_quotes_in_json_is_not_made_null_or_a_number():
    found = read("qwen3", turn_of(LOOSE), tagged_json('{"a": none, "b": 007, "c": None, "d": 0.5}'))
    assert found.calls == [("write", {"a": "none", "b": "007", "c": None, "d": 0.5})]


@pytest.mark.parametrize("name", TAGGED)
def test_under_a_grammar_a_string_may_hold_the_tags_of_its_format(name):
    example = written(name, ("write", GOOD))
    texts = ["doc:\n<parameter=x>\n1\n</parameter>\nmore", "a</parameter>", "a </tool_call> b"]
    texts += ["<arg_key>x</arg_key><arg_value>1</arg_value> more", "a</arg_value>", example]
    texts += [f"Call it so:\n{example}\nand wait.", "<parameter=n> and <arg_value> open one"]
    texts += ['<parameter name="a">\n</parameter>\n<b>', "a\n</parameter>\nb §</arg_value>§ c"]
    texts += ["see </parameter></function> x"]
    other = tool("other", SCHEMA, strict=True)
    for turn in (turn_of(STRICT), turn_of(LOOSE, tool_choice="required"), turn_of(LOOSE, other)):
        for text in texts:
            calls = [("write", GOOD | {"text": text}), ("write", GOOD)]
            found = read(name, turn, as_answer(name, written(name, *calls)))
            assert found.calls == [("write", GOOD | {"text": text.replace("§", "")}), calls[1]]
    wrong = written(name, ("write", {"text": texts[0], "n": "oops"}))
    assert not model_of(name).accepts(turn_of(STRICT), as_answer(name, wrong))


@pytest.mark.parametrize("name", FORMATS)
def test_with_a_strict_tool_prose_may_mention_a_marker(name):
    prose = "<tool_call> or <|tool_call>, `[TOOL_CALLS]`, <function=f> and <think> come first.\n"
    found = read(name, turn_of(STRICT), as_answer(name, prose))
    assert (found.text.strip(), found.calls) == (prose.strip(), [])
    if name not in ("gptoss", "llama3_1"):
        good, bad = (as_answer(name, prose + written(name, ("write", a))) for a in (GOOD, {"n": 1}))
        assert read(name, turn_of(STRICT), good).calls == [("write", GOOD)]
        assert not model_of(name).accepts(turn_of(STRICT), bad)


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
@pytest.mark.parametrize("gap", ["", " ", "\n\n"])
def test_json_after_a_marker_is_no_mention_however_it_is_spaced(name, gap):
    call = written(name, ("write", {"n": "a"})).replace("\n", gap, 1)
    assert not model_of(name).accepts(turn_of(STRICT), call)


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_may_mention_a_marker_whatever_the_choice(name):
    thought, call = "I should use <tool_call> or `<|tool_call>`.", written(name, ("write", GOOD))
    for choice, answer in {"auto": call, "required": call, "none": "Hi"}.items():
        text = as_answer(name, answer).replace("Hm.", thought)
        found = read(name, turn_of(STRICT, tool_choice=choice), text)
        assert (found.thinking.strip(), len(found.calls)) == (thought, choice != "none")


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("offered", [STRICT, *in_full(LOOSE)])
def test_a_call_in_thinking_is_a_draft_unless_it_ends_the_reply(name, offered):
    turn, drafted = turn_of(offered), {"text": LONG, "n": 2}
    draft, call = written(name, ("write", drafted)), written(name, ("write", GOOD))
    broken = draft[: draft.index(LONG) + 9]
    for thought in (f"Draft:\n{draft}\nNo, better not.", f"{draft}\n{draft}", broken):
        for answer, expected in [("Hi", ("Hi", [])), (call, ("", [("write", GOOD)]))]:
            found = read(name, turn, as_answer(name, answer).replace("Hm.", thought))
            assert (found.thinking.strip(), (found.text.strip(), found.calls)) == (
                thought,
                expected,
            )
    unclosed = as_answer(name, "").partition("Hm.")[0] + f"So.\n{draft}\n{call}"
    found = read(name, turn, unclosed)
    assert (found.thinking.strip(), found.calls) == ("So.", [("write", drafted), ("write", GOOD)])
    assert model_of(name).read(turn, unclosed, "length").calls == []


def test_a_strict_call_that_cannot_be_enforced_is_checked_afterwards():
    unique = having(text=STRING, n={"type": "array", "uniqueItems": True})
    patterned = {"type": "object", "patternProperties": {"^n": {"type": "integer"}}}
    for name, schema, good, bad in [
        ("qwen3", unique, [1, 2], [1, 1]),
        ("qwen3_coder", patterned | {"properties": {"n": {"type": "integer"}}}, 1, "a"),
    ]:
        turn = turn_of(tool("write", schema, strict=True))
        good, bad = ({"text": LONG, "n": n} for n in (good, bad))
        assert read(name, turn, written(name, ("write", good))).calls == [("write", good)]
        found = read(name, turn, text := written(name, ("write", bad)))
        assert (found.text, found.calls) == (text, [])
        with pytest.raises(FieldError, match="cannot be"):
            model_of(name).grammar(turn_of(tool("write", schema, strict=True), tool_choice="any"))


@pytest.mark.parametrize("name", ["qwen3", "lfm2_2_5"])
def test_a_strict_schema_that_can_be_neither_enforced_nor_checked_is_refused(name):
    with pytest.raises(FieldError, match="strict tool 'f'"):
        model_of(name).grammar(turn_of(tool("f", having(a={"$ref": "other.json"}), strict=True)))


def test_a_tool_that_is_not_allowed_is_not_called_in_any_spelling():
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "other"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    turn = turn_of(LOOSE, tool("other", SCHEMA), tool_choice=choice)
    text = f"Now <function=write><parameter=text>{LONG}</parameter></function>"
    assert read("qwen3_coder", turn, text).gist == ("", text, [], [])
    assert not model_of("lfm2_2_5").accepts(turn, written("lfm2_2_5", ("write", GOOD)))


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4_v10"])
@pytest.mark.parametrize("differ", [False, True])
def test_unions_of_references_do_not_multiply_the_work(name, differ):
    def union(at):
        return [{"$ref": f"#/$defs/d{at + 1}", "title": str(n * differ)} for n in range(14)]

    defined = {f"d{at}": {"anyOf": union(at)} for at in range(7)} | {"d7": STRING}
    schema = having(a={"$ref": "#/$defs/d0"}) | {"$defs": defined}
    turn = turn_of(tool("write", schema), tool_choice="required")
    found = read(name, turn, as_answer(name, written(name, ("write", {"a": "b"}))))
    assert found.calls == [("write", {"a": "b"})]


@pytest.mark.parametrize("text", ["x", LONG])
def test_a_strict_call_in_a_spelling_that_the_grammar_takes_for_text_is_checked(text):
    for name, call in {
        "llama3_1": "{'name': 'write', 'parameters': %r}",
        "mistral_medium_3_5": "[TOOL_CALLS] write[ARGS]%r",
    }.items():
        good, bad = call % (GOOD | {"text": text}), call % {"zzz": text}
        assert read(name, turn_of(STRICT), good).calls == [("write", GOOD | {"text": text})]
        assert read(name, turn_of(STRICT), bad).gist == ("", bad, [], [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_strict_call_streams(name):
    call = written(name, ("write", GOOD | {"text": LONG}))
    found = read(name, turn_of(STRICT), call if name == "gptoss" else as_answer(name, call))
    assert LONG not in next(e for e in found.events if isinstance(e, ToolCall)).arguments
    assert found.calls == [("write", GOOD | {"text": LONG})]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4_7"])
@pytest.mark.parametrize("count", [10, *in_full(60)])
def test_whatever_tags_a_string_holds_a_strict_call_fits_or_is_text(name, count):
    model, turn = model_of(name), turn_of(STRICT)
    tags = ["</parameter>", "<parameter=n>", "<parameter=text>", "</function>", "</tool_call>"]
    if name == "glm4_7":
        tags = ["</arg_value>", "<arg_key>n</arg_key><arg_value>", "</tool_call>", "§</arg_value>§"]
    injected = written(name, ("write", GOOD | {"text": f"a{tags[0]}{tags[1]}oops"}))
    assert not model.accepts(turn, as_answer(name, injected))
    assert model.read(turn, as_answer(name, injected)).calls == []
    for chance in map(random.Random, range(count)):
        value = "".join(chance.choices([*tags, "\n", "a"], k=chance.randrange(6)))
        text = as_answer(name, written(name, ("write", GOOD | {"text": value})))
        model.accepts(turn, text)  # which raises if the grammar is too complex
        for arguments in filter(None, (each for _, each in model.read(turn, text).calls)):
            assert {key: type(each) for key, each in arguments.items()} == {"text": str, "n": int}


@pytest.mark.parametrize(
    ("name", "call", "prose"),
    [
        ("qwen3_coder", xml(text="x"), "\nA call ends with </parameter></function>."),
        ("qwen3_coder", xml(text="x"), "\nIt ends with </parameter></function></tool_call>"),
        ("qwen3_coder", xml(text="x"), "\nWrite `\n</parameter>\n</function>` last."),
        ("glm4_7", glm(text="x"), "\nA call ends with </arg_value></tool_call>."),
    ],
)
def test_closing_tags_in_the_prose_after_a_call_are_prose(name, call, prose):
    found = read(name, turn_of(LOOSE), as_answer(name, call + prose))
    assert found.calls == [("write", {"text": "x"})]
    assert found.text == prose


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_is_read_whatever_its_names_hold(name):
    arguments = {" a": 1, "a:b": "x", "a<b>": {"c,d:": 2}}
    inner = having(**{"c,d:": {"type": "integer"}})
    schema = having(**{" a": {"type": "integer"}, "a:b": STRING, "a<b>": inner})
    for called in ("get weather", "a<b>{c}[d]"):
        tools = tool(called, schema, strict=True), tool("get", SCHEMA)
        turn = turn_of(*tools, tool_choice="required")
        call = written(name, ("NAME", arguments)).replace("NAME", called)
        found = read(name, turn, call if name == "gptoss" else as_answer(name, call))
        assert found.calls == [(called, arguments)]
