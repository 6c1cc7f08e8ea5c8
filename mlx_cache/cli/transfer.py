"""``export`` and ``import``: a prompt's state as a bundle, or as one of mlx-lm's files."""

import argparse
from typing import Any

from mlx_cache.api import exchange
from mlx_cache.api.prompts import open_prompt
from mlx_cache.cli import flags, prompt_forms
from mlx_cache.cli.output import prefill_bar, print_json, printable
from mlx_cache.errors import CacheError, DtypeError, InputError
from mlx_cache.reuse.export_import import import_bundle
from mlx_cache.reuse.room import require_room


def run_export(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    args = _parse(parser, argv, flags.STATE_FLAGS)
    path = args.prompt_cache_file
    if path is not None and not path.endswith(".safetensors"):
        path += ".safetensors"  # mlx-lm reads no other, and adds it too
    model, tokenizer, tokens = flags.load_with_prompt(args, open_ended=path is not None)
    with flags.open_cache(args, model, tokenizer) as (manager, tracked), prefill_bar() as on_step:
        request = open_prompt(manager, tracked, tokens, flags.state_options(args))
        if path is None:
            exchange.export_bundle(manager, request, args.bundle, on_step)
        else:
            exchange.export_file(manager, request, path, {"model": args.model}, on_step)
    _report(args, "Exported {:,} tokens to {}.", len(tokens), path or args.bundle)


def run_import(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--pin", action="store_true", help="never evict the bundle's prompt")
    args = _parse(parser, argv, flags.STATE_FLAGS.difference(flags.PREFILL_FLAGS))
    num_tokens = _import_file(args) if args.bundle is None else _import_bundle(args)
    _report(
        args, "Imported {:,} tokens from {}.", num_tokens, args.bundle or args.prompt_cache_file
    )


def _import_bundle(args: argparse.Namespace) -> int:
    if prompt_forms.is_given(args) or args.salt is not None:
        raise InputError("a bundle has its own prompt and salt, so give neither")
    options = flags.cache_options(args)
    del options["memory_limit"]
    return import_bundle(args.bundle, **options, pin=args.pin)


def _import_file(args: argparse.Namespace) -> int:
    if args.pin:
        raise InputError("--pin is for a --bundle")
    model, tokenizer, tokens = flags.load_with_prompt(args, open_ended=True)
    with flags.open_cache(args, model, tokenizer, memory_limit=0) as (manager, tracked):
        request = open_prompt(manager, tracked, tokens, flags.state_options(args))
        require_room(manager, request)
        try:
            exchange.import_file(request, args.prompt_cache_file)
        except DtypeError as error:
            raise InputError(f"{error}. Give the file's as --dtype, here and to generate") from None
        manager.store.enforce_disk_limit()
        if (stored := request.explain().reuse.matched_tokens) < len(tokens):
            raise CacheError(f"only {stored:,} of {len(tokens):,} tokens could be stored")
    return len(tokens)


def _parse(parser: argparse.ArgumentParser, argv: list[str], wanted: set[str]) -> Any:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--bundle", metavar="FILE", help="with checkpoints; importing it needs no model or prompt")
    add(
        "--prompt-cache-file",
        metavar="FILE",
        help="mlx-lm's file. As in mlx_lm.cache_prompt, a --prompt ends inside the user's message",
    )
    return flags.parse_with_model(parser, argv, wanted)


def _report(args: argparse.Namespace, sentence: str, num_tokens: int, path: str) -> None:
    if args.json:
        print_json({"file": path, "prompt_tokens": num_tokens})
    else:
        print(sentence.format(num_tokens, printable(path)))
