"""A chat as the prompt of ``prefill``, ``explain`` and the like: a list, a request, or a file."""

import json
import os
from typing import Any

from mlx_cache.chat.requests import anthropic, responses
from mlx_cache.chat.requests.chat import Chat, Json, field
from mlx_cache.chat.templates.template import ChatTemplate
from mlx_cache.errors import InputError
from mlx_cache.textfile import read_text


def is_chat(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return bool(prompt) and isinstance(prompt[0], dict)
    return isinstance(prompt, dict | os.PathLike)


def read_json(path: str | os.PathLike[str]) -> Any:
    text = read_text(os.fspath(path))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{os.fspath(path)} is not JSON: {error}") from None


def read_chat(given: Any, tools: Any = None) -> tuple[Chat, Json]:
    """With its template's settings. ``given`` is a list of messages, the body of a request in one
    of the server's protocols, or the path of a JSON file that holds either."""
    given = read_json(given) if isinstance(given, os.PathLike) else given
    request = {"messages": list(given)} if isinstance(given, list | tuple) else given
    settings = field(request, "chat_template_kwargs", dict, {})
    request = request if tools is None else request | {"tools": tools}
    chat = chat_of(request)
    if chat.has_images:
        raise InputError("a chat that is given as a prompt can have no images")
    if not (chat.messages or chat.tools):
        raise InputError("the chat must have messages or tools")
    return chat, settings


def chat_of(request: Json) -> Chat:
    """From the body of a request, in whichever of the server's protocols it is."""
    if "input" in request:
        return responses.read_chat(request)
    if anthropic.is_own_form(request):
        return anthropic.read_chat(request)
    system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
    return Chat.of(request | {"messages": system + field(request, "messages", list)})


def chat_tokens(chat: Chat, settings: Json, tokenizer: Any) -> list[int]:
    """Those that the server makes of it."""
    if tokenizer is None:
        raise InputError("a chat needs a tokenizer: give the engine one")
    return ChatTemplate(tokenizer).tokens(chat, settings)
