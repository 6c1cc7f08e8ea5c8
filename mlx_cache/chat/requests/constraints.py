"""What a request says of its reply's form. Each function gives fields of a ``Turn``."""

from collections.abc import Iterable
from typing import Any

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests import responses
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.fields import Fields, objects_in
from mlx_cache.chat.requests.turn import OutputFormat, ToolChoice


class _OpenAI(Fields):
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True


class _Completions(_OpenAI):
    response_format: Json = {}


class _Format(Fields):
    format: Json = {}


class _Responses(_OpenAI):
    text: _Format = _Format()


class _ToolChoice(Fields):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Messages(Fields):
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _Format = _Format()
    output_format: Json = {}  # the older name of ``output_config.format``


def of_completions(body: Json) -> dict[str, Any]:
    given = _Completions.read(body)
    strict_names = _strict_names(map(_flat, objects_in(body.get("tools"))))
    output_format = _output_format("response_format", _flat(given.response_format))
    return _openai_calls(given, strict_names) | {"output_format": output_format}


def of_responses(body: Json) -> dict[str, Any]:
    given = _Responses.read(body)
    tools = responses.read_tools(body)
    strict_names = _strict_names(tool.declared | {"name": tool.full_name} for tool in tools)
    output_format = _output_format("text.format", given.text.format)
    return _openai_calls(given, strict_names) | {"output_format": output_format}


def of_messages(body: Json) -> dict[str, Any]:
    given = _Messages.read(body)
    output_format = _output_format("output_config.format", given.output_config.format)
    output_format = output_format or _output_format("output_format", given.output_format)
    choice = given.tool_choice
    if choice.type not in ("auto", "none", "any", "tool"):
        why = f"{choice.type!r:.100} is not supported: give auto, none, any or tool"
        raise refusal("tool_choice", why)
    names = (_name_of({"name": choice.name}),) if choice.type == "tool" else None
    blocks = (b for m in objects_in(body.get("messages")) for b in objects_in(m.get("content")))
    added = objects_in([block.get("tool") for block in blocks])
    definitions = objects_in([tool.get("definition") for tool in added])
    strict_names = _strict_names([*objects_in(body.get("tools")), *definitions])
    is_single = choice.disable_parallel_tool_use or choice.type == "tool"
    return {
        "max_calls": 0 if choice.type == "none" else 1 if is_single else None,
        "tool_choice": ToolChoice(choice.type in ("any", "tool"), names, strict_names),
        "output_format": output_format,
    }


def _openai_calls(given: _OpenAI, strict_names: frozenset[str]) -> dict[str, Any]:
    mode: Any = given.tool_choice
    names, is_single = None, not given.parallel_tool_calls
    if isinstance(mode, dict) and mode.get("type") == "allowed_tools":
        allowed = _flat(mode)
        if not isinstance(allowed.get("tools"), list):
            raise refusal("tool_choice", "must list the allowed tools")
        mode, names = allowed.get("mode", "auto"), tuple(map(_name_of, allowed["tools"]))
    elif isinstance(mode, dict):
        mode, names, is_single = "required", (_name_of(mode),), True
    mode = "required" if mode == "any" else mode  # as Mistral's clients say it
    if mode not in ("auto", "none", "required"):
        why = f"{mode!r:.100} is not supported: give auto, none, required or a tool"
        raise refusal("tool_choice", why)
    return {
        "max_calls": 0 if mode == "none" else 1 if is_single else None,
        "tool_choice": ToolChoice(mode == "required", names, strict_names),
    }


def _output_format(param: str, given: Json) -> OutputFormat | None:
    kind, schema = given.get("type") or "text", given.get("schema")
    if kind == "text":
        return None
    if kind == "json_object":
        return OutputFormat(schema if isinstance(schema, dict) else {"type": "object"}, param)
    if kind != "json_schema":
        raise refusal(param, f"{kind!r:.100} is not supported: give json_schema or json_object")
    if not isinstance(schema, dict):
        raise refusal(param, "must have a schema, which is an object")
    return OutputFormat(schema, param)


def _name_of(tool: Any) -> str:
    flat = _flat(tool) if isinstance(tool, dict) else {}
    if not isinstance(flat.get("name"), str):
        raise refusal("tool_choice", f"{tool!r:.100} does not name a tool")
    return responses.DeclaredTool(flat.get("namespace"), flat).full_name


def _strict_names(tools: Iterable[Json]) -> frozenset[str]:
    return frozenset(str(tool.get("name")) for tool in tools if tool.get("strict") is True)


def _flat(given: Json) -> Json:
    """Lift an object's fields from under the name of its type, where chat completions put them."""
    inner = given.get(str(given.get("type")))
    return given | inner | {"type": given["type"]} if isinstance(inner, dict) else given
