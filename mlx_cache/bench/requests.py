"""Time to the first token on chat workloads, beside no cache and the peers."""

import argparse

from mlx_cache.bench.chats import ChatRaces
from mlx_cache.bench.long_chat import long_chat
from mlx_cache.bench.racing import warm_up
from mlx_cache.bench.replay import replay
from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.subject import (
    DEFAULT_MODEL,
    add_model_arguments,
    add_template_arguments,
    load_subject,
    positive,
)
from mlx_cache.bench.traces import read_trace
from mlx_cache.errors import InputError

_LAYOUTS = ("gemma3_text", "falcon_h1")  # sliding windows, and recurrent layers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--trace", metavar="FILE", help="replay your own JSONL of requests, and nothing else")
    add("--block-tokens", type=positive, default=2, help="tokens for each of a trace's hash_ids")
    add("--room", type=positive, metavar="N", help="limit memory to N of a trace's conversations")
    add("--sample", type=positive, default=20, help="how many of a trace's requests to check")
    add_template_arguments(parser)
    add("--prompt-tokens", type=positive, default=2000, help="of the document (default: 2000)")
    add("--misses", type=positive, default=4, help="how many misses to time")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    if args.room and not args.trace:
        raise InputError("--room needs a --trace")
    trace = read_trace(args.trace, args.block_tokens) if args.trace else None
    model, tokenizer = load_subject(args)
    if not tokenizer.has_chat_template and not (trace and all(turn.tokens for turn in trace)):
        raise InputError("the workloads are chats, and this model has no chat template")
    warm_up(model)
    if trace:
        return [replay(args, trace, model, tokenizer, progress)]
    races = ChatRaces(args, model, tokenizer, progress)
    tables = [races.repeated(), races.misses(), races.workloads()]
    if str(args.tiny).endswith("+life"):
        progress("A long chat")
        tables.append(long_chat(model, tokenizer))
    for layout in _LAYOUTS if args.model == DEFAULT_MODEL and not args.tiny else ():
        own = argparse.Namespace(**vars(args) | {"tiny": layout})
        model, tokenizer = load_subject(own)
        warm_up(model)
        tables.append(ChatRaces(own, model, tokenizer, progress).workloads())
    return tables
