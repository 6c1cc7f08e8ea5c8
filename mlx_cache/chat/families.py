"""The formats of calls that are known, by family. A family has the name of mlx-lm's parser for it,
if there is one. A model's reply is searched for every format of its family."""

# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

from typing import Any

from mlx_cache.chat.formats import CallFormat, Channels, call_format

THINKING_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]  # beside mlx-lm's

_OBJECT = '{"name": "$name", "arguments": {$arguments}}'
_LLAMA = '{"name": "$name", "parameters": {$arguments}}'
_QWEN = (
    "<function=$name>$arguments\n</function>",
    "tags",
    "\n<parameter=$key>\n$value\n</parameter>",
)
_KIMI_K3 = "<|open|>tools<|sep|>$calls<|close|>tools<|sep|>"
_KIMI_K3_CALL = '<|open|>call tool="$name" index="$index"<|sep|>%s<|close|>call<|sep|>'
_KIMI_K3_ARGUMENT = '<|open|>argument key="$key" type="%s"<|sep|>$value<|close|>argument<|sep|>'

PLAIN = call_format("<tool_call>\n$calls\n</tool_call>", _OBJECT, "json")


def _glm(prefix: str) -> tuple[CallFormat, ...]:
    start, end = f"<{prefix}tool_call>", f"</{prefix}tool_call>"
    key, value = (f"<{prefix}arg_{part}>${part}</{prefix}arg_{part}>" for part in ("key", "value"))
    return (
        call_format(f"{start}$calls", f"$name$arguments{end}", "tags", key + value),
        call_format(f"{start}\n$calls\n{end}", _OBJECT, "json"),
        call_format(f"{start}$calls{end}", "$name\n{$arguments}", "json"),
    )


def _dsml(section: str, gap: str = "") -> CallFormat:
    tag = f"｜DSML｜{gap}"
    argument = f'<{tag}parameter name="$key" string="%s">$value</{tag}parameter>'
    return call_format(
        f"<{tag}{section}>\n$calls\n</{tag}{section}>",
        f'<{tag}invoke name="$name">\n$arguments\n</{tag}invoke>',
        *("tags", argument % "true", argument % "false"),
        between_arguments="\n",
        between_calls="\n",
    )


def _deepseek(call: str) -> CallFormat:
    calls = "<｜tool▁calls▁begin｜>$calls<｜tool▁calls▁end｜>"
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return call_format(calls, call, "json", between_calls="")


def _kimi_k2(prefix: str) -> CallFormat:
    return call_format(
        "<|tool_calls_section_begin|>$calls<|tool_calls_section_end|>",
        f"<|tool_call_begin|>{prefix}$name:$index<|tool_call_argument_begin|>"
        "{$arguments}<|tool_call_end|>",
        "json",
        between_calls="",
        call_id=f"{prefix}$name:$index",
    )


_HARMONY = Channels(
    thinking="<|channel|>analysis<|message|>",
    answer="<|channel|>final<|message|>",
    aside="<|channel|>commentary<|message|>",
    calls=tuple(
        f"{header}{content_type}<|message|>"
        for header in (
            " to=functions.$name<|channel|>commentary",
            "<|channel|>commentary to=functions.$name",
        )
        for content_type in (" json", "", " code", " <|constrain|>json", "<|constrain|>json")
    ),
    between="<|end|><|start|>assistant",
    last_tags=("<|call|>", "<|return|>"),
    has_several_calls=False,
)
_MUSE = Channels(
    thinking=" to=self<|message|>",
    answer=" to=user<|message|>",
    aside=" to=commentary<|message|>",
    calls=(" to=$name<|message|>",),
    between="<|eom|><|start|>assistant",
    last_tags=("<|eot|>",),
)
_INKLING = Channels(
    thinking="<|content_thinking|>",
    answer="<|content_text|>",
    aside="<|content_text|>",
    calls=("$name<|content_invoke_tool_json|>",),
    between="<|end_message|><|message_model|>",
    last_tags=("<|content_model_end_sampling|>",),
)

FAMILIES: dict[str, tuple[CallFormat, ...]] = {
    "json_tools": (PLAIN,),
    "qwen3_coder": (
        call_format("<tool_call>\n$calls\n</tool_call>", *_QWEN, prefers_strings=True),
        # The model often leaves out the first tag.
        call_format("$calls\n</tool_call>", *_QWEN, prefers_strings=True, is_marked=False),
    ),
    "glm47": _glm(""),
    "laguna": _glm(""),
    "longcat": _glm("longcat_"),
    "gemma4": (
        call_format(
            "<|tool_call>$calls<tool_call|>",
            *("call:$name{$arguments}", "quoted", '$key:<|"|>$value<|"|>'),
            is_sorted=True,
        ),
    ),
    "function_gemma": (
        call_format(
            "<start_function_call>$calls<end_function_call>",
            *("call:$name{$arguments}", "quoted", "$key:<escape>$value<escape>"),
            is_sorted=True,
        ),
    ),
    "mistral": (
        call_format("[TOOL_CALLS]$calls", "$name[ARGS]{$arguments}", "json"),
        call_format("[TOOL_CALLS]$calls", "$name[CALL_ID]$id[ARGS]{$arguments}", "json"),
        call_format(
            "[TOOL_CALLS][$calls]", _OBJECT[:-1] + ', "id": "$id"}', "json", between_calls=", "
        ),
    ),
    "pythonic": (
        call_format(
            "<|tool_call_start|>[$calls]<|tool_call_end|>",
            *("$name($arguments)", "python"),
            between_calls=", ",
        ),
    ),
    "olmo3": (
        call_format(
            "<function_calls>$calls</function_calls>",
            *("$name($arguments)", "python"),
            between_calls="\n",
        ),
    ),
    "dsml": (_dsml("calls", " "), _dsml("tool_calls"), _dsml("function_calls")),
    "deepseek_v3": (
        _deepseek("function<｜tool▁sep｜>$name\n```json\n{$arguments}\n```"),
        _deepseek("$name<｜tool▁sep｜>{$arguments}"),
    ),
    "minimax_m2": (
        call_format(
            "<minimax:tool_call>\n$calls\n</minimax:tool_call>",
            '<invoke name="$name">$arguments\n</invoke>',
            *("tags", '\n<parameter name="$key">$value</parameter>'),
            between_calls="\n",
        ),
    ),
    "minicpm5": (
        call_format(
            "$calls",
            '<function name="$name">$arguments</function>',
            *("tags", '<param name="$key">$value</param>'),
            verbatim=("<![CDATA[", "]]>"),
        ),
    ),
    "kimi_k2": (_kimi_k2("functions."), _kimi_k2("")),
    "kimi_k3": (
        call_format(
            *(_KIMI_K3, _KIMI_K3_CALL % "$arguments"),
            *("tags", _KIMI_K3_ARGUMENT % "string", _KIMI_K3_ARGUMENT % "$type"),
            can_be_forced=False,  # its thinking, its text and its calls begin with the same token
        ),
        call_format(
            _KIMI_K3,
            _KIMI_K3_CALL % '<|open|>json type="object"<|sep|>{$arguments}<|close|>json<|sep|>',
            "json",
        ),
    ),
    "harmony": (call_format("$calls", "{$arguments}", "json", channels=_HARMONY),),
    "muse_spark": (
        call_format(
            "<atem:function_calls>\n$calls\n</atem:function_calls>",
            '<atem:invoke name="$name">$arguments\n</atem:invoke>',
            *("tags", '\n<atem:parameter name="$key">$value</atem:parameter>'),
            channels=_MUSE,
        ),
    ),
    "inkling": (
        call_format(
            "$calls",
            *('{"name":"$name","args":{$arguments}}', "json"),
            channels=_INKLING,
            is_sorted=True,
        ),
    ),
    "llama": (
        call_format("$calls", _LLAMA, "json", is_marked=False),
        call_format("<|python_tag|>$calls", _LLAMA, "json", is_marked=False),
    ),
}


def named_family(tokenizer: Any) -> tuple[CallFormat, ...]:
    """Return the formats of the family whose parser mlx-lm has chosen for the tokenizer."""
    module = getattr(getattr(tokenizer, "tool_parser", None), "__module__", "")
    return FAMILIES.get(module.rpartition(".")[2], ())
