"""What a request says of its reply's form. Each function gives fields of a ``Turn``."""

from typing import Any

from mlx_cache.chats.chat import Json
from mlx_cache.serving.errors import refusal
from mlx_cache.serving.protocols.fields import Fields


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
    disable_parallel_tool_use: bool = False


class _Messages(Fields):
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _Format = _Format()
    output_format: Json = {}


def of_completions(body: Json) -> dict[str, Any]:
    given = _Completions.read(body)
    _require_text("response_format", given.response_format)
    return _calls(given.tool_choice, in_parallel=given.parallel_tool_calls)


def of_responses(body: Json) -> dict[str, Any]:
    given = _Responses.read(body)
    _require_text("text.format", given.text.format)
    return _calls(given.tool_choice, in_parallel=given.parallel_tool_calls)


def of_messages(body: Json) -> dict[str, Any]:
    given = _Messages.read(body)
    _require_text("output_config.format", given.output_config.format)
    _require_text("output_format", given.output_format)
    choice = given.tool_choice
    return _calls(choice.type, in_parallel=not choice.disable_parallel_tool_use)


def _calls(choice: Any, *, in_parallel: bool) -> dict[str, Any]:
    if choice not in ("auto", "none"):
        raise refusal("tool_choice", f"{choice!r:.100} is not supported: give auto or none")
    return {"max_calls": 0 if choice == "none" else None if in_parallel else 1}


def _require_text(param: str, given: Json) -> None:
    if (kind := given.get("type", "text")) != "text":
        raise refusal(param, f"{kind!r:.100} is not supported")
