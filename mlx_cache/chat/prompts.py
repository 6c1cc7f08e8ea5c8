"""A chat as the prompt of ``prefill``, ``generate`` and the like: a list, a request, or a file."""

import json
import os
from dataclasses import replace
from typing import Any

from mlx_cache.chat.continuing import continued
from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.recalling import note_request, recalled
from mlx_cache.chat.requests.reading import read_prompt_turn, require_text_chat
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Prompt
from mlx_cache.errors import InputError
from mlx_cache.store.notes import Notes
from mlx_cache.textfile import read_text


def without_chat(
    prompt: Any, given: dict[str, Any], tokenizer: Any, notes: Notes, *, wants_reply: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Turn a prompt that is a chat into its tokens, and return it with the caller's options. The
    options lose ``tools``, and gain the body's ``cache_salt`` and ``cache_store``."""
    tools, options = given.get("tools"), {k: v for k, v in given.items() if k != "tools"}
    if not is_chat(prompt):
        if tools is not None:
            raise InputError("tools go with a list of messages, not with text or tokens")
        return prompt, options
    turn = read_chat(prompt, tools)
    if turn.salt is not None and options.get("salt") is None:
        options["salt"] = turn.salt
    options |= {} if turn.stores else {"store": False}
    turn = replace(turn, salt=options.get("salt"), stores=bool(options.get("store", True)))
    return chat_tokens(turn, tokenizer, notes, wants_reply=wants_reply), options


def read_chat(given: Any, tools: Any = None) -> Turn:
    """Read a list of messages, the body of a request, or a JSON file that holds either."""
    given = read_json(given) if isinstance(given, os.PathLike) else given
    body = {"messages": list(given)} if isinstance(given, list | tuple) else given
    if not isinstance(body, dict):
        raise InputError(f"a chat is a list of messages or a request, not {type(body).__name__}")
    return require_text_chat(read_prompt_turn(body if tools is None else body | {"tools": tools}))


def chat_tokens(
    turn: Turn, tokenizer: Any, notes: Notes | None = None, *, wants_reply: bool = False
) -> list[int]:
    """Return the tokens that the server makes of the turn's chat, to answer it or to warm it."""
    if tokenizer is None:
        raise InputError("a chat needs a tokenizer: give the engine one")
    template, notes = dialect_of(tokenizer).template, notes or Notes()
    turn = recalled(turn, template, notes)
    assert turn.chat is not None
    if wants_reply:
        note_request(turn, notes)
    elif turn.begun is None:
        return list(template.tokens(turn.chat, turn.template_settings).tolist())
    tokens = template.prompt(template.adapt(turn.chat), turn.template_settings)
    return list(continued(Prompt(tokens), turn.begun, tokenizer).tokens.tolist())


def read_json(path: str | os.PathLike[str]) -> Any:
    text = read_text(os.fspath(path))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{os.fspath(path)} is not JSON: {error}") from None


def is_chat(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return bool(prompt) and isinstance(prompt[0], dict)
    return isinstance(prompt, dict | os.PathLike)
