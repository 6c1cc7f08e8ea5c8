"""The ways to give a command its prompt: a user's message, a system prompt alone, or a chat."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_cache.chat.requests.chat import Json
from mlx_cache.errors import InputError
from mlx_cache.store.notes import notes_in
from mlx_cache.textfile import read_text
from mlx_cache.tokens import encode_prompt


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-file", metavar="FILE", help="read the user's message from a text file")
    add("--system-prompt-file", metavar="FILE", help="read the system prompt from a text file")
    add("--messages", metavar="FILE", help="a chat, as a JSON list of messages or a request's body")
    add("--tools", metavar="FILE", help="a JSON list of tools")


def is_given(args: argparse.Namespace) -> bool:
    names = ("prompt", "prompt_file", "system_prompt", "system_prompt_file", "messages", "tools")
    return any(getattr(args, name) is not None for name in names)


def read_prompt(args: argparse.Namespace, *, open_ended: bool) -> Callable[[Any], list[int]]:
    """Read the files now, before a model loads. The result turns a tokenizer into the tokens. An
    ``open_ended`` prompt stops inside the user's message, so that a question can follow."""
    from mlx_cache.chat.prompts import chat_tokens, read_chat, read_json

    if args.system_prompt_file is not None:
        if args.system_prompt is not None:
            raise InputError("--system-prompt cannot be combined with --system-prompt-file")
        args.system_prompt = read_text(args.system_prompt_file)
    tools = None if args.tools is None else read_json(args.tools)
    if args.messages is None and (args.prompt is not None or args.prompt_file is not None):
        text = _user_text(args, escapes=not open_ended)
        return lambda tokenizer: _user_tokens(args, text, tools, tokenizer, open_ended)
    if not is_given(args):
        raise InputError("give the prompt: --prompt, --prompt-file, --system-prompt or --messages")
    if args.ignore_chat_template or args.prefill_response is not None:
        raise InputError("--ignore-chat-template and --prefill-response need a --prompt")
    if args.messages is None:
        if not (args.system_prompt or tools):
            given = args.tools or args.system_prompt_file or "the system prompt"
            raise InputError(f"{given} is empty")
        system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        turn = read_chat(system, tools)
    elif (args.system_prompt, args.prompt_file) != (None, None) or args.prompt is not None:
        raise InputError("--messages is the whole chat, so it cannot be combined with a prompt")
    else:
        turn = read_chat(Path(args.messages), tools)
    args.salt = turn.salt if args.salt is None else args.salt
    settings = turn.template_settings | _template_settings(args)
    turn = replace(turn, template_settings=settings, salt=args.salt)

    def tokens(tokenizer: Any) -> list[int]:
        with notes_in(args.cache_dir) as notes:
            return chat_tokens(turn, tokenizer, notes)

    return tokens


def _user_text(args: argparse.Namespace, escapes: bool) -> str:
    if args.prompt_file is not None or args.prompt == "-":
        text = read_text("-" if args.prompt_file is None else args.prompt_file)
    else:
        text = args.prompt.replace("\\n", "\n").replace("\\t", "\t") if escapes else args.prompt
    if not text:
        raise InputError("the prompt is empty")
    return str(text)


def _user_tokens(
    args: argparse.Namespace, text: str, tools: Any, tokenizer: Any, open_ended: bool
) -> list[int]:
    """Tokenize as mlx_lm.generate and cache_prompt do, unless the template would lose a part."""
    from mlx_cache.chat.dialect import dialect_of
    from mlx_cache.chat.prompts import read_chat

    if args.ignore_chat_template or not tokenizer.has_chat_template:
        if tools is not None:
            raise InputError("--tools needs a chat template")
        return encode_prompt(text, tokenizer)
    settings, template = _template_settings(args), dialect_of(tokenizer).template
    turns = {"system": args.system_prompt, "user": text, "assistant": args.prefill_response}
    messages = [{"role": role, "content": said} for role, said in turns.items() if said is not None]
    chat = read_chat(messages, settings.get("tools") if tools is None else tools).chat
    assert chat is not None
    is_open = open_ended or args.prefill_response is not None
    return list(template.prompt(template.adapt(chat), settings, is_open=is_open).tolist())


def _template_settings(args: argparse.Namespace) -> Json:
    try:
        return dict(json.loads(args.chat_template_config or "{}"))
    except (ValueError, TypeError) as error:
        raise InputError(f"--chat-template-config is no JSON object: {error}") from None
