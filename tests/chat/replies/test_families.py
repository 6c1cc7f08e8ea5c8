"""The families of which trl has no template. Each gets a small one here."""

# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

import pytest

from tests.chat.replies.grammars.support import Model, tool, turn_of

# The markup before the calls, a call and the markup after them, and how an argument is written.
JSON = None
LAYOUTS = {
    "minimax": (
        *("<minimax:tool_call>\n", '<invoke name="NAME">\nARGS</invoke>\n', "</minimax:tool_call>"),
        '<parameter name="KEY">VALUE</parameter>\n',
    ),
    "minicpm": ("", '<function name="NAME">ARGS</function>', "", '<param name="KEY">VALUE</param>'),
    "longcat": (
        *("", "<longcat_tool_call>NAME\nARGS</longcat_tool_call>", ""),
        "<longcat_arg_key>KEY</longcat_arg_key>\n<longcat_arg_value>VALUE</longcat_arg_value>\n",
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGS<|tool_call_end|>",
        *("<|tool_calls_section_end|>", JSON),
    ),
    "deepseek_v3_1": (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>",
        *("<｜tool▁calls▁end｜>", JSON),
    ),
    "deepseek_v3_2": (
        "\n\n<｜DSML｜function_calls>\n",
        '<｜DSML｜invoke name="NAME">\nARGS</｜DSML｜invoke>\n',
        "</｜DSML｜function_calls>",
        '<｜DSML｜parameter name="KEY" string="{{ (v is string) | tojson }}">'
        "VALUE</｜DSML｜parameter>\n",
    ),
    "function_gemma": (
        *("", "<start_function_call>call:NAME{{ '{' }}ARGS}<end_function_call>", ""),
        "KEY:{{ '<escape>' ~ v ~ '<escape>' if v is string else v }}{{ ',' if not loop.last }}",
    ),
    "mistral_nemo": (
        "[TOOL_CALLS][",
        '{"name": "NAME", "arguments": ARGS, "id": "{{ c.id }}"}{{ ", " if not loop.last }}',
        *("]", JSON),
    ),
}


def template_of(start, call, end, argument):
    arguments = "{{ c.function.arguments | tojson }}"
    if argument:
        argument = argument.replace("KEY", "{{ k }}").replace("VALUE", "{{ v }}")
        arguments = "{% for k, v in c.function.arguments.items() %}" + argument + "{% endfor %}"
    call = call.replace("NAME", "{{ c.function.name }}").replace("ARGS", arguments)
    calls = start + "{% for c in m.tool_calls %}" + call + "{% endfor %}" + end
    message = "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>"
    return "{{ tools | tojson }}{% for m in messages %}" + message + "{% endfor %}"


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_family_is_known_by_its_rendering_and_its_calls_are_forced_and_read(family):
    model = Model(template_of(*LAYOUTS[family]))
    schema = {"properties": {"n": {"type": "integer"}, "text": {"type": "string"}}}
    calls = [("write", {"n": 7, "text": "  7\n"}), ("write", {})]
    for choice in ("required", "auto"):
        turn = turn_of(tool("write", schema, strict=True), tool_choice=choice)
        written = model.written(turn, calls)
        assert model.accepts(turn, written)
        assert model.read(turn, written).calls == calls
        assert not model.accepts(turn, model.written(turn, [("write", {"n": "a"})]))
