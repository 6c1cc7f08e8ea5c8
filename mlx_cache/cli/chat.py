"""``mlx-cache chat``."""

import argparse
from pathlib import Path
from typing import Any

import mlx.core as mx
import platformdirs
from huggingface_hub import try_to_load_from_cache
from mlx_lm.chat import setup_arg_parser
from mlx_lm.cli_ui import ChatUI
from rich.markup import escape

from mlx_cache import outfile
from mlx_cache.api.generation import responses
from mlx_cache.chat.prompts import without_chat
from mlx_cache.chat.requests.chat import standard_role
from mlx_cache.cli import conversation, flags
from mlx_cache.cli.conversation import Messages
from mlx_cache.cli.output import describe, printable
from mlx_cache.errors import InputError
from mlx_cache.models.ranks import launched_ranks
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.manager import StoreManager


def run_chat(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    flags.borrow(parser, setup_arg_parser())
    flags.add_cache(parser)
    add = parser.add_argument
    add("--resume", action="store_true", help="go on with the latest unnamed conversation")
    add("--conversation", metavar="FILE", help="keep it in this JSON file, and go on with it")
    defaults = {"dtype": parser.get_default("dtype")}
    args = parser.parse_args(argv, argparse.Namespace(model=None, dtype=None))  # unless given

    flags.cache_options(args)
    latest = platformdirs.user_state_path("mlx-cache") / "chat.json"
    path = Path(args.conversation or latest).expanduser().resolve()
    ranks, messages = launched_ranks(), []
    with ranks.together():  # only rank 0 keeps the conversation
        if ranks.rank == 0:
            if args.resume and not path.exists():
                raise InputError(f"there is no conversation to resume in {path}")
            goes_on = (args.resume or args.conversation) and path.exists()
            messages = conversation.load(path) if goes_on else []
            outfile.require_writable(path, makes_folders=True)
            if args.model is None:
                defaults |= _own_model(path, messages, parser.get_default("model"))
    messages, defaults = ranks.gather([messages, defaults])[0]
    vars(args).update({k: value for k, value in defaults.items() if getattr(args, k) is None})
    mx.random.seed(args.seed)
    model, tokenizer = flags.load(args)
    if not tokenizer.has_chat_template:
        raise InputError(f"the model {args.model!r} has no chat template")
    with flags.open_cache(args, model, tokenizer) as (manager, tracked):
        _converse(args, manager, tracked, messages, None if ranks.rank else path)


def _own_model(path: Path, messages: Messages, default: str) -> dict[str, str]:
    """Return the flags that the conversation was held with. One that has replies but names no model
    can have been the default model's only if that has been downloaded."""
    fields = conversation.latest_model_fields(path, messages)
    is_unknown = not fields and any(standard_role(each["role"]) == "assistant" for each in messages)
    if is_unknown and not isinstance(try_to_load_from_cache(default, "config.json"), str):
        raise InputError(f"{path} does not say which model gave its replies: give --model once")
    return fields


def _converse(
    args: argparse.Namespace,
    manager: StoreManager,
    tracked: TrackedModel,
    messages: Messages,
    path: Path | None,
) -> None:
    """Run the chat. Ranks other than the first have no path, and show and save nothing."""
    tokenizer = tracked.tokenizer
    if args.system_prompt is not None:
        messages = [{"role": "system", "content": args.system_prompt}, *_split(messages)[1]]
    sampler = flags.sampler(args, tokenizer)
    flags.require_usable_sampler(sampler, tracked)
    model_fields = conversation.model_fields(args)
    options = flags.state_options(args) | {"sampler": sampler, "max_tokens": args.max_tokens}
    # mlx-lm's heading reads these as markup.
    shown = {k: escape(printable(v)) if isinstance(v, str) else v for k, v in vars(args).items()}
    with ChatUI(argparse.Namespace(**shown), rank=int(path is None)) as ui:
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
                chat, notes = conversation.for_template(messages), manager.store.notes
                prompt, _ = without_chat(chat, options, tokenizer, notes, wants_reply=True)
                pieces = []
                for response in responses(manager, tracked, tokenizer, prompt, options):
                    ui.stream_token(response.text)
                    pieces.append(response.text)
                messages.append({"role": "assistant", "content": "".join(pieces), **model_fields})
                ui.end_turn(response)
                assert response.reuse is not None
                print(f"  {describe(response.reuse)}")
                if path:
                    conversation.save(path, messages)
        ui.say_bye()


def _ask(ui: Any) -> str:
    try:
        return str(ui.prompt())
    except EOFError:
        return "q"


def _split(messages: Messages) -> tuple[Messages, Messages]:
    """Split the messages into the system prompt, if there is one, and the rest."""
    count = int(bool(messages) and standard_role(messages[0]["role"]) == "system")
    return messages[:count], messages[count:]
