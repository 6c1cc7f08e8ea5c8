"""The forms in which models write a call, and which of them a model uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from mlx_lm.tool_parsers import json_tools

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.replies.parsing.argument_types import odd_keys
from mlx_cache.chat.replies.parsing.call import Call, require
from mlx_cache.chat.replies.parsing.json_arguments import JsonReader
from mlx_cache.chat.replies.parsing.source import Reading, Source
from mlx_cache.chat.replies.parsing.tagged_arguments import (
    FUNCTION,
    GLM,
    QWEN,
    TaggedReader,
    read_name,
)
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.templates import plain_tools

Schemas = dict[str, Any]  # of the offered tools' arguments, by each tool's name


@dataclass(frozen=True)
class CallFormat:
    start: str  # empty if a call has no marker, and can only open the reply or follow a call
    end: str
    # It reads all that follows ``start``, and writes the arguments but for their last brace.
    read: Callable[["CallFormat", Source, Call, Schemas], Reading[None]] | None
    # One of mlx-lm's parsers, for a whole call that ``read`` does not know.
    parse: Callable[[str, Any], Any] | None = None
    parses: Literal["anything", "JSON", "JSON or a name"] = "anything"  # by how the call begins
    is_marked: bool = True  # if not, only an offered tool's name makes it a call


def _read_json(form: CallFormat, source: Source, call: Call, schemas: Schemas) -> Reading[None]:
    """``{"name": "f", "arguments": {...}}``"""
    reader = JsonReader(source, call, form.end)
    yield from source.space()
    require((yield from source.take("{")))
    while (key := (yield from reader.key())) not in ("arguments", "parameters"):
        yield from _read_field(key, reader, call)
        yield from source.space()
        require((yield from source.take(",")))
    require(call.name and (form.is_marked or call.name in schemas))
    yield from reader.open_object()
    yield from source.space()
    while (yield from source.take(",")):
        yield from _read_field((yield from reader.key()), reader, call)
        yield from source.space()
    if form.end:
        yield from source.span(r"[\s}]")  # small models miscount their braces
        yield from _read_end(form, source)
    else:
        require((yield from source.take("}")))
        yield from source.take(";")


def _read_field(key: str, reader: JsonReader, call: Call) -> Reading[None]:
    require(key in ("type", "id") or (key == "name" and not call.name))
    value = yield from reader.word()
    if key == "name":
        call.name = value
    elif key == "id" and value:
        call.id = value


def _read_end(form: CallFormat, source: Source, *next_starts: str) -> Reading[None]:
    yield from source.space()
    if (yield from source.peek()) and not (yield from source.take(form.end)):
        require((yield from source.sees(form.start, *next_starts)))


def _read_qwen(form: CallFormat, source: Source, call: Call, schemas: Schemas) -> Reading[None]:
    """``<function=f><parameter=x>1</parameter></function>``"""
    if form.is_marked:
        yield from source.space()
        require((yield from source.take(FUNCTION)))
    call.name = yield from read_name(source, schemas)
    require(call.name and (form.is_marked or call.name in schemas))
    yield from source.take(">")
    yield from TaggedReader(source, call, QWEN, schemas.get(call.name)).arguments()


def _read_glm(form: CallFormat, source: Source, call: Call, schemas: Schemas) -> Reading[None]:
    """``f<arg_key>x</arg_key><arg_value>1</arg_value>``"""
    call.name = yield from read_name(source, schemas)
    yield from source.space()
    require(call.name and (call.name in schemas or (yield from source.sees(GLM.key_start))))
    yield from TaggedReader(source, call, GLM, schemas.get(call.name)).arguments()


def _read_gemma(form: CallFormat, source: Source, call: Call, schemas: Schemas) -> Reading[None]:
    """``call:f{x:1}``"""
    yield from source.space()
    require((yield from source.take("call:")))
    call.name = yield from read_name(source, schemas)
    require(call.name and (form.is_marked or call.name in schemas))
    keys = odd_keys(schemas.get(call.name))
    yield from JsonReader(source, call, form.end, keys).open_object()
    yield from _read_end(form, source, "call:")


def _read_mistral(form: CallFormat, source: Source, call: Call, schemas: Schemas) -> Reading[None]:
    """``f[ARGS]{"x": 1}``"""
    call.name = yield from read_name(source, schemas)
    if (yield from source.take("[CALL_ID]")):
        call.id = (yield from read_name(source)) or call.id
    yield from source.space()
    require(call.name and (yield from source.take("[ARGS]")))
    yield from JsonReader(source, call, form.start).open_object()
    yield from _read_end(form, source)


_PLAIN = CallFormat(
    plain_tools.CALL_START, plain_tools.CALL_END, _read_json, json_tools.parse_tool_call, "JSON"
)
_LLAMA = [CallFormat(start, "", _read_json, is_marked=False) for start in ("", "<|python_tag|>")]


def call_formats(tokenizer: Any, tools: list[Json]) -> list[CallFormat]:
    """Return the formats of calls to look for in a reply, in the order in which to try them."""
    described = [_PLAIN] if tools and dialect_of(tokenizer).template.describes_tools else []
    if not tokenizer.has_tool_calling:
        return described or (_LLAMA if tools and _is_llama(tokenizer) else [])
    start, end, parse = tokenizer.tool_call_start, tokenizer.tool_call_end, tokenizer.tool_parser
    match getattr(parse, "__module__", "").removeprefix("mlx_lm.tool_parsers."):
        case "json_tools":
            own = [CallFormat(start, end, _read_json, parse, "JSON")]
        case "qwen3_coder":  # whose parser leaves out an argument that it cannot read
            bare = CallFormat(FUNCTION, end, _read_qwen, is_marked=False)
            own = [CallFormat(start, end, _read_qwen), bare]
        case "glm47":  # whose parser makes a call of any text
            own = [CallFormat(start, end, _read_glm, parse, "JSON or a name")]
        case "gemma4":  # one pair of markers may hold several calls
            further = CallFormat("", end, _read_gemma, is_marked=False)
            own = [CallFormat(start, end, _read_gemma), further]
        case "mistral":
            own = [CallFormat(start, end, _read_mistral, parse, "JSON")]
        case _:
            own = [CallFormat(start, end, None, parse)]
    return described + own


def has_channels(tokenizer: Any) -> bool:
    """Tell whether the model writes gpt-oss's format, which is called Harmony."""
    return _template_has(tokenizer, "<|channel|>", "<|message|>", "<|call|>")


def has_own_calls(tokenizer: Any) -> bool:
    """Tell whether the calls that the model's own template asks for can be read."""
    return bool(tokenizer.has_tool_calling) or has_channels(tokenizer) or _is_llama(tokenizer)


def _is_llama(tokenizer: Any) -> bool:
    return _template_has(tokenizer, "ipython", '"parameters": ')


def _template_has(tokenizer: Any, *texts: str) -> bool:
    template = tokenizer.chat_template
    return isinstance(template, str) and all(text in template for text in texts)
