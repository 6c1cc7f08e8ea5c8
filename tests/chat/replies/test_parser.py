"""Replies that models are reported to write, and text that no model should."""

import json
import pkgutil
import random
import re
import sys

import pytest
from mlx_lm import tool_parsers

from mlx_cache.chat.families import FAMILIES
from mlx_cache.chat.replies.events import Arguments, ToolCall
from mlx_cache.chat.requests.chat import function_tool
from mlx_cache.engine.jobs import Token
from tests.chat.replies.support import (
    cut,
    glm,
    in_full,
    parse,
    parser_for,
    tagged_json,
    tokenizer_of,
    xml,
)

LONG = "A line of a file.\n" * 20
HEADER = "<|channel|>commentary to=functions.write <|constrain|>json<|message|>"
# For each template, a call of ``write`` with a text that needs no escapes.
WRITES = {
    "qwen3": lambda text: tagged_json(f'{{"text": "{text}"}}'),
    "smollm2": lambda text: tagged_json(f'{{"text": "{text}"}}'),
    "qwen3_coder": lambda text: xml(text=text),
    "glm4_7": lambda text: glm(text=text),
    "gemma4": lambda text: f'<|tool_call>call:write{{text:<|"|>{text}<|"|>}}<tool_call|>',
    "gptoss": lambda text: f'{HEADER}{{"text":"{text}"}}',
    "llama3_1": lambda text: f'{{"name": "write", "parameters": {{"text": "{text}"}}}}',
    "mistral_medium_3_5": lambda text: f'[TOOL_CALLS]write[ARGS]{{"text": "{text}"}}',
}


def parsed(name, text, **options):
    """The same whether it comes at once or a character at a time."""
    found = parse(tokenizer_of(name), text, **options)
    assert parse(tokenizer_of(name), [text], **options).gist == found.gist
    return found


@pytest.mark.parametrize(("name", "write"), [("qwen3_coder", xml), ("glm4_7", glm)])
@pytest.mark.parametrize("after", ["\nDone.", *in_full("")])
def test_an_argument_may_hold_the_tags_of_its_own_format(name, write, after):
    example = write(path="a", text="b")
    end = example[example.rindex("b") + 1 :] if write is xml else "</arg_value></tool_call>"
    texts = ["</parameter>", "a </tool_call> b", "</arg_value> c", "</function>\n</tool_call>"]
    texts += [f"Call it so:\n{example}\nand wait.", example, f"{example}\n{example}", f"{end}\nand"]
    texts += ["<parameter=path> and <arg_value> open one"]
    for text in texts:
        for arguments in ({"text": text, "path": "p"}, {"path": "p", "text": text}):
            found = parsed(name, f"{write(**arguments)}\n{write(**arguments)}{after}")
            assert (found.calls, found.text) == ([("write", arguments)] * 2, after), text


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "integer"}, "10-20", "10-20"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "12345678901234567891", 12345678901234567891),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "yes", "yes"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, " 5\n", " 5\n"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[1] or [2]", "[1] or [2]"),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, json.dumps([LONG]), [LONG]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, f"[a] {LONG}", f"[a] {LONG}"),
        ({"$ref": "#/$defs/level"}, "2", 2),
        ({"$ref": "#/properties/a/anyOf/0"}, "7", 7),
        ({"$ref": "#/properties/x"}, '{"a": NaN}', '{"a": NaN}'),
        ({"$ref": "#/nowhere", "type": "integer"}, "7", 7),
        ({"anyOf": [{"$ref": "#/properties/x"}, {"type": "integer"}]}, "7", 7),
        ({"allOf": [{"anyOf": [{"type": "integer"}, {f"x-{n}": n}]} for n in range(40)]}, "7", 7),
    ],
)
def test_a_bare_value_gets_its_schemas_type_or_stays_as_written(schema, written, value):
    listed = {"a": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "x": schema}
    parameters = {"properties": listed, "$defs": {"level": {"enum": [1, 2]}}}
    tools = [function_tool("write", "", parameters)]
    for name, write in [("qwen3_coder", xml), ("glm4_7", glm)]:
        assert parsed(name, write(x=written), tools=tools).written == [
            ("write", json.dumps({"x": value}))
        ]


def test_a_union_that_says_more_of_an_argument_leaves_it_its_type():
    ranges = [{"properties": {"x": bound}} for bound in ({"minimum": 1}, {"maximum": -1})]
    schema = {"properties": {"x": {"type": "integer"}}, "anyOf": ranges}
    tools = [function_tool("write", "", schema)]
    assert parsed("qwen3_coder", xml(x=7), tools=tools).calls == [("write", {"x": 7})]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"count": 10-20}', {"count": "10-20"}),
        ('{"text": "a 5" disk", "count": 1}', {"text": 'a 5" disk', "count": 1}),
        ('{"text": "print("a", "b")"}', {"text": 'print("a", "b")'}),
        ('{"text": "x = {"a": "b"}; y"}', {"text": 'x = {"a": "b"}; y'}),
        ('{"text": "\\d\n\\ud83d\\ude00\\ud83d",}', {"text": "\\d\n😀\ufffd"}),
        ("{'text': 'it's', 'force': True}", {"text": "it's", "force": True}),
        ('{"text": "</tool_call>"}}', {"text": "</tool_call>"}),
        ('"{\\"count\\": 1}"', {"count": 1}),
        ('"text"', "text"),
        ('{"count": 1"}', None),
        ('{"text": "a" "path": "b"}', None),
        ('{"text": "no end}', None),
    ],
)
def test_json_with_a_slip_is_a_call_if_it_can_be_read_and_else_text(written, arguments):
    found = parsed("qwen3", text := tagged_json(written))
    expected = ([], text) if arguments is None else ([("write", arguments)], "")
    assert (found.calls, found.text, found.end.has_calls) == (*expected, arguments is not None)


def test_a_call_may_lack_its_arguments_but_not_its_name():
    assert parsed("qwen3", '<tool_call>{"name": "f"}</tool_call>').calls == [("f", {})]
    nameless = '<tool_call>{"arguments": {}}</tool_call>'
    assert parsed("qwen3", nameless).gist == ("", nameless, [], [])


def test_a_string_without_its_end_does_not_swallow_the_next_call():
    broken = tagged_json('{"text": "a}')
    found = parsed("qwen3", broken + tagged_json("{}"))
    assert (found.text, found.calls) == (broken, [("write", {})])


@pytest.mark.parametrize("name", [name for name in WRITES if name not in ("gptoss", "llama3_1")])
def test_prose_that_mentions_a_marker_stays_prose_and_a_later_call_is_found(name):
    prose = "Write <tool_call>, <|tool_call> or [TOOL_CALLS] and <think> of </tool_call> then.\n"
    assert parsed(name, prose).text == prose
    found = parsed(name, prose + WRITES[name]("a"))
    assert (found.text, found.calls) == (prose.rstrip(), [("write", {"text": "a"})])


def test_thinking_that_mentions_a_marker_stays_thinking():
    found = parsed("qwen3", "Use <tool_call> now.</think>Yes.", thinks=True)
    assert (found.thinking, found.text) == ("Use <tool_call> now.", "Yes.")


@pytest.mark.parametrize("end", ["", "\n</tool_call>"])
def test_an_xml_call_without_its_opening_tag_counts_if_its_tool_is_offered(end):
    def bare(name):
        return xml(name, count=1).removeprefix("<tool_call>").removesuffix("\n</tool_call>") + end

    found = parsed("qwen3_coder", f"Now:{bare('write')}")
    assert (found.text, found.calls) == ("Now:", [("write", {"count": 1})])
    assert parsed("qwen3_coder", bare("other")).text == bare("other")


def test_llamas_json_is_a_call_only_if_its_tool_is_offered():
    call = '{"type": "function", "name": "write", "parameters": {}}'
    assert parsed("llama3_1", f"<|python_tag|>{call}; {call}").calls == [("write", {})] * 2
    for text in (call.replace("write", "Ada"), f"Say {call}", '{"name": "write", "age": 3}'):
        assert parsed("llama3_1", text).text == text


def test_gpt_oss_channels_come_apart():
    thinking = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    preamble = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    found = parsed("gptoss", f'{thinking}{preamble}{HEADER}{{"count":1}}<|call|>invented')
    assert found.gist == ("Hm.", "On it.", [("write", '{"count": 1}')], [True])
    assert found.unread == "invented"
    assert parsed("gptoss", f"{thinking}<|channel|>final<|message|>Hi.").text == "Hi."
    assert parsed("gptoss", f"{thinking}<|channel|>fin", finish="length").text == ""
    code = "<|channel|>analysis to=python code<|message|>print(1)"
    assert parsed("gptoss", code).text == "to=python print(1)"


@pytest.mark.parametrize("name", WRITES)
def test_a_long_call_streams_and_one_that_is_cut_short_is_left_unfinished(name):
    text, parser, sent = WRITES[name](LONG), parser_for(tokenizer_of(name)), ""
    middle = text.index(LONG) + len(LONG) - 1
    for event in (event for each in text[:middle] for event in parser.feed(Token(each))):
        assert isinstance(event, ToolCall | Arguments)
        sent += event.text if isinstance(event, Arguments) else event.arguments
    assert sent == json.dumps({"text": LONG[:-1]})[:-2]
    assert parsed(name, text).calls == [("write", {"text": LONG})]
    found = parsed(name, text[:middle], finish="length")
    assert (found.written, found.are_whole, found.end.reason) == (
        [("write", sent)],
        [False],
        "length",
    )


@pytest.mark.parametrize("name", WRITES)
def test_with_one_call_allowed_the_reply_ends_at_the_next_and_with_none_it_is_text(name):
    call = WRITES[name]("a")
    found = parsed(name, call + "<|end|>" * (name == "gptoss") + WRITES[name](LONG), max_calls=1)
    assert (found.calls, found.end.reason) == ([("write", {"text": "a"})], "end")
    assert LONG in found.unread
    assert parsed(name, call, max_calls=1).end.num_tokens == len(call) + 1  # with the end token
    found = parsed(name, call, max_calls=0)
    assert (found.calls, found.text) == ([], call.replace(HEADER, "to=functions.write "))


def test_a_stop_word_ends_the_text_and_is_not_looked_for_in_a_call():
    found = parsed("qwen3", WRITES["qwen3"]("halt") + "a halt" + tagged_json("{}"), stops=("halt",))
    assert (found.calls, found.text) == ([("write", {"text": "halt"})], "a ")


OTHER_FORMS = [
    ("json_tools", '{"arguments": {"text": "a"}, "name": "write"}'),
    ("glm47", '{"name": "write", "arguments": {"text": "a"}}'),
    ("glm47", 'write\n{"text": "a"}'),
    ("laguna", "write\n<arg_key>text</arg_key>\n<arg_value>a</arg_value>\n"),
    ("gemma4", 'call:write{text:<|"|>a<|"|>}call:write{text:<|"|>b<|"|>}'),
    ("function_gemma", "call:write{text:<escape>a<escape>}"),
    ("mistral", '[{"name": "write", "arguments": {"text": "[TOOL_CALLS]"}, "id": "abc"}]'),
    ("mistral", 'write[ARGS]{"text": "a"}[TOOL_CALLS]write[ARGS]{"text": "b"}'),
    ("pythonic", '[write(text="a"), write(count=2)]'),
    ("pythonic", '[\n write(text=r"\\b\\n", lines=[r\'\\t\']),\n write(text="a"),\n]'),
    (
        "longcat",
        "write\n<longcat_arg_key>text</longcat_arg_key><longcat_arg_value>a</longcat_arg_value>",
    ),
    ("minicpm5", '"write"><param name="text">a</param>'),
    ("minimax_m2", '<invoke name="write"><parameter name="text">a</parameter></invoke>'),
    (
        "kimi_k2",
        "<|tool_call_begin|>functions.write:0<|tool_call_argument_begin|>{}<|tool_call_end|>",
    ),
    ("kimi_k3", '<|open|>call tool="write" index="1"<|sep|><|close|>call<|sep|>'),
    ("qwen3_coder", "<function=write><parameter=text>a</parameter></function>"),
]


@pytest.mark.parametrize(("parser", "written"), OTHER_FORMS)
def test_what_mlx_lm_parses_is_parsed_alike(parser, written):
    tokenizer = tokenizer_of("qwen3", tool_parser_type=parser)
    expected = tokenizer.tool_parser(written, None)
    expected = expected if isinstance(expected, list) else [expected]
    prose = f"After {tokenizer.tool_call_start} comes a call. "
    found = parse(tokenizer, prose + tokenizer.tool_call_start + written + tokenizer.tool_call_end)
    assert (found.text, found.calls) == (prose, [(c["name"], c["arguments"]) for c in expected])
    for call, given in zip(found.message["tool_calls"], expected, strict=True):
        assert call["id"] == given.get("id", call["id"])


@pytest.mark.parametrize(
    ("parser", "written"),
    [
        ("pythonic", '<|tool_call_start|>[write(text="%s")]<|tool_call_end|>'),
        (
            "minimax_m2",
            '<minimax:tool_call>\n<invoke name="write">\n<parameter name="text">%s</parameter>\n'
            "</invoke>\n</minimax:tool_call>",
        ),
        ("minicpm5", '<function name="write"><param name="text">%s</param></function>'),
        ("function_gemma", "<start_function_call>call:write{text:<escape>%s<escape>}"),
    ],
)
def test_a_string_keeps_its_brackets_and_its_white_space(parser, written):
    tokenizer = tokenizer_of("qwen3", tool_parser_type=parser)
    for text in ("x = [f(1)]\nprint(x)", "    indented\n", "\n", f"f(a=1), g()]\n{LONG} "):
        assert parse(tokenizer, written % text).calls == [("write", {"text": text})]


@pytest.mark.parametrize("quote", "'\"")
def test_code_with_bare_quotes_is_one_string_in_pythons_syntax(quote):
    texts = ['print("a")\nmain()', 'print("a", end="")', 'x = [f("a"), write(count=1)]']
    texts += ['open(f"a", path="b")', '# 5" disk\nf("a", count=2)', 'f("""a\nb""")\nmain()']
    texts += ['a 5" disk', 'cut -d" " a', 'print("a",', 'f(", ")', 'echo "a\nb']
    tokenizer = tokenizer_of("qwen3", tool_parser_type="pythonic")
    for text in (each.replace('"', quote) for each in texts):
        string = f"text={quote}{text}{quote}"
        written = f"<|tool_call_start|>[write({string}, count=1), write({string})]<|tool_call_end|>"
        calls = [("write", {"text": text, "count": 1}), ("write", {"text": text})]
        for pieces in (written, [written]):
            assert parse(tokenizer, pieces).calls == calls


@pytest.mark.parametrize(
    ("name", "written", "text"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes", "Yes"),
        ("qwen3", "<think>\nHm.\n</think>\n\n    code\n", "    code\n"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]Yes", "Yes"),
    ],
)
def test_thinking_comes_apart_from_the_answer_without_the_templates_padding(name, written, text):
    assert parsed(name, written).gist == ("Hm.", text, [], [])


def test_every_parser_of_mlx_lm_has_a_family():
    assert {module.name for module in pkgutil.iter_modules(tool_parsers.__path__)} <= set(FAMILIES)


def test_a_format_with_headers_of_its_own_is_followed():
    tokenizer = tokenizer_of("muse_spark", chat_template_type="muse_spark")
    call = '<atem:invoke name="write"><atem:parameter name="count">1</atem:parameter></atem:invoke>'
    call = f"<atem:function_calls>{call}</atem:function_calls>"
    found = parse(tokenizer, f" to=self<|message|>Hm.<|eom|>assistant to=write<|message|>{call}")
    assert found.gist == ("Hm.", "", [("write", '{"count": 1}')], [True])


NOISE = [
    *"\"\\{}[],:<>\n '",
    "\\u12",
    "\\ud83d",
    "<think>",
    "</think>",
    "<|end|>",
    "<|start|>",
    "1e",
]
_PIECE = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)


def garbled(name, chance):
    """Calls with pieces dropped, repeated and added. Each word ``wN`` in it is unique."""
    pieces = [p for size in (1, 30, 1) for p in _PIECE.findall(WRITES[name]("W " * size) + "W")]
    for _ in range(chance.randrange(8)):
        at = chance.randrange(len(pieces))
        pieces[at : at + chance.randrange(3)] = [chance.choice(chance.choice([pieces, NOISE, "W"]))]
    pieces = pieces[: chance.choice([None, chance.randrange(len(pieces))])]
    return "".join(f"w{at}w" if piece == "W" else piece for at, piece in enumerate(pieces))


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("count", [20, *in_full(2500)])
def test_garbled_calls_raise_nothing_and_lose_no_word_wherever_they_are_cut(name, count):
    for chance in map(random.Random, range(count)):
        text = garbled(name, chance)
        found = parse(tokenizer_of(name), cut(text, chance))
        assert found.gist == parse(tokenizer_of(name), [text]).gist, text
        shown = re.findall(r"w\d+w", str(found.gist))
        lost = set(re.findall(r"w\d+w", text)).symmetric_difference(shown)
        headers = "".join(re.findall(r"[^\s<]*<\|message\|>", text))  # each one's last word
        assert all(word in headers for word in lost), text
        assert len(shown) == len(set(shown)), text


def work(name, text):
    """Calls, and the characters that built-in methods are called on."""
    parser, total = parser_for(tokenizer_of(name)), 0
    tokens = [*(Token(text[at : at + 8]) for at in range(0, len(text), 8)), Token("", "stop")]

    def count(frame, event, argument):
        nonlocal total
        total += 1
        if event == "return" and isinstance(argument, str):
            total += len(argument)

    sys.setprofile(count)
    try:
        for token in tokens:
            parser.feed(token)
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, lambda n, name=name: WRITES[name]("some text\n" * n)) for name in WRITES),
        ("qwen3", lambda n: WRITES["qwen3"]('a", "b' * n)),
        ("qwen3", lambda n: "<tool_call>{" * n),
        ("qwen3_coder", lambda n: xml(text=xml(path="a") * n)),
        pytest.param("qwen3_coder", lambda n: f"{xml(text='a')} and " * n, marks=pytest.mark.full),
        ("qwen3_coder", lambda n: xml(lines=json.dumps(["a line"] * n))),
    ],
)
@pytest.mark.parametrize("size", [20, *in_full(50)])
def test_eight_times_the_text_is_at_most_about_eight_times_the_work(name, text, size):
    work(name, text(1))  # which compiles the patterns
    assert work(name, text(8 * size)) < 11 * work(name, text(size))
