"""A template with no place for tools gets them, their calls and their results as text."""

import itertools

import pytest

from mlx_cache.bench.tiny import CHATML
from mlx_cache.chat.requests import anthropic
from mlx_cache.chat.requests.chat import Chat, function_tool, tool_call
from mlx_cache.chat.templates.template import ChatTemplate
from tests.chat.templates.support import ALTERNATING, EACH, MARK, SHOW, TEMPLATES
from tests.server.support import SCHEMA, TEMPLATE, system, user
from tests.support import tokenizer

TOOLS = [function_tool("weather", "Now.", SCHEMA)]
CALLS = [tool_call(city, "weather", f'{{"city":"{city}"}}') for city in ("Bern", "Rome")]
WRITTEN = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Bern", "Rome")
)
LOOP = [
    system(),
    user("Weather?"),
    {"role": "assistant", "content": "I will look.\n", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "Bern", "content": "sun"},
    {"role": "tool", "tool_call_id": "Rome", "content": 'a "storm"'},
    user("Be quick."),
    {"role": "assistant", "content": "Mixed."},
    user("Thanks."),
]


def text_of(source, messages, tools=TOOLS):
    template = ChatTemplate(tokenizer(source))
    return template.render(template.adapt(Chat.of({"messages": messages, "tools": tools})), {})


@pytest.mark.parametrize(("source", "expected"), [(CHATML, True), (TEMPLATE, False), (None, False)])
def test_tools_are_described_only_if_a_template_would_drop_them(source, expected):
    assert ChatTemplate(tokenizer(source)).traits.describes_tools is expected


def test_the_model_sees_the_tools_and_each_turn_extends_what_it_wrote():
    first, second, third = (text_of(CHATML, LOOP[:end]) for end in (2, 6, 8))
    assert '{"name": "weather", "description": "Now.", "parameters": {"type": "object"' in first
    assert first.count("<|start|>system") == 1
    assert second.startswith(f"{first}I will look.\n{WRITTEN}<|end|>")
    assert '<tool_response>\n{"name": "weather", "content": "a \\"storm\\""}\n</tool_r' in second
    assert third.startswith(f"{second}Mixed.<|end|>")


def test_a_template_that_takes_only_alternating_turns_gets_them():
    source = EACH.replace("BODY", TEMPLATES["refuses any"] + ALTERNATING + SHOW)
    for earlier, later in itertools.pairwise(text_of(source, LOOP[:end]) for end in (2, 6, 8)):
        assert "Now." in earlier
        assert later.startswith(earlier.removesuffix(">"))


def test_calls_are_shown_without_tools_and_a_chat_with_neither_is_left_alone():
    assert WRITTEN in text_of(CHATML, LOOP, tools=None)
    chat = Chat.of({"messages": [*LOOP[:2], LOOP[3]]})
    assert ChatTemplate(tokenizer(CHATML)).adapt(chat) == chat


def test_a_mark_on_a_tool_lies_after_its_description():
    template, tool = ChatTemplate(tokenizer(CHATML)), {"name": "f", "input_schema": {}, **MARK}
    chat = anthropic.read_chat({"tools": [tool], "messages": [user("Hi")]})
    prompt = template.tokens(chat, {})
    (mark,) = template.marks(template.adapt(chat), prompt, {})
    assert template.tokenizer.decode(prompt[:mark]).endswith('"parameters": {}}\n')


def test_a_strict_tool_has_the_same_prompt():
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    assert text_of(CHATML, LOOP, strict) == text_of(CHATML, LOOP)
