"""``mlx-cache chat``."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
from rich.markup import escape

from mlx_cache.cli import flags
from mlx_cache.cli.output import describe, printable
from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.inputs.textfile import read_text
from mlx_cache.loading.models import load_model, start_mlx

Messages = list[dict[str, str]]


def run_chat(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    start_mlx()
    import mlx.core as mx
    from mlx_lm.chat import setup_arg_parser

    for action in setup_arg_parser()._actions:
        if action.dest != "help":
            parser._add_action(action)
    flags.add_cache(parser)
    add = parser.add_argument
    add("--resume", action="store_true", help="go on with the latest unnamed conversation")
    add("--conversation", metavar="FILE", help="keep it in this JSON file, and go on with it")
    args = parser.parse_args(argv)

    from mlx_cache import CacheEngine

    options = flags.cache_options(args)
    latest = platformdirs.user_state_path("mlx-cache") / "chat.json"
    path = Path(args.conversation or latest).expanduser().resolve()
    if args.resume and not path.exists():
        raise InputError(f"there is no conversation to resume in {path}")
    messages = _load(path) if (args.resume or args.conversation) and path.exists() else []
    if mx.distributed.init().size() > 1:
        raise UnsupportedError("chat runs in one process: use mlx_lm.chat for several")
    mx.random.seed(args.seed)
    trust = {"trust_remote_code": args.trust_remote_code}
    model, tokenizer = load_model(
        args.model, args.dtype, adapter_path=args.adapter_path, tokenizer_config=trust, **trust
    )
    if not tokenizer.has_chat_template:
        raise InputError(f"the model {args.model!r} has no chat template")
    with CacheEngine(model, tokenizer, **options) as engine, flags.naming_refusals():
        _converse(args, engine, tokenizer, messages, path)


def _converse(
    args: argparse.Namespace, engine: Any, tokenizer: Any, messages: Messages, path: Path
) -> None:
    from mlx_lm.cli_ui import ChatUI

    if args.system_prompt is not None:
        messages = [{"role": "system", "content": args.system_prompt}, *_split(messages)[1]]
    sampler = flags.sampler(args, tokenizer)
    options = flags.state_options(args) | {"sampler": sampler, "max_tokens": args.max_tokens}
    # mlx-lm's heading reads these as markup.
    shown = {k: escape(printable(v)) if isinstance(v, str) else v for k, v in vars(args).items()}
    with ChatUI(argparse.Namespace(**shown)) as ui:
        for message in _split(messages)[1][-2:]:
            print(f"{printable(message['role'])}: {printable(message['content'])}")
        while (query := _ask(ui)) != "q":
            if query == "r":
                messages = _split(messages)[0]
                ui.say_reset()
            elif query == "h":
                ui.say_help()
            else:
                messages.append({"role": "user", "content": query})
                pieces = []
                for response in engine.stream_generate(_render(tokenizer, messages), **options):
                    ui.stream_token(response.text)
                    pieces.append(response.text)
                messages.append({"role": "assistant", "content": "".join(pieces)})
                ui.end_turn(response)
                print(f"  {describe(response.reuse)}")
                _save(path, messages)
        ui.say_bye()


def _ask(ui: Any) -> str:
    try:
        return str(ui.prompt())
    except EOFError:
        return "q"


def _split(messages: Messages) -> tuple[Messages, Messages]:
    """The system prompt, if there is one, and the rest."""
    count = int(bool(messages) and messages[0]["role"] == "system")
    return messages[:count], messages[count:]


def _render(tokenizer: Any, messages: Messages) -> list[int]:
    try:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    except Exception as error:  # a template raises whatever it likes
        raise InputError(f"the model's chat template refuses the conversation: {error}") from error


def _load(path: Path) -> Messages:
    text = read_text(str(path))
    try:
        messages = json.loads(text.strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no conversation, since it is not JSON: {error}") from None
    if not isinstance(messages, list) or not all(
        isinstance(each, dict) and all(isinstance(each.get(k), str) for k in ("role", "content"))
        for each in messages
    ):
        raise InputError(f"{path} is no conversation: a list of objects with a role and a content")
    return messages


def _save(path: Path, messages: Messages) -> None:
    """The file appears whole, and readable by its owner alone."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(messages, draft, indent=1)
        os.replace(draft.name, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
