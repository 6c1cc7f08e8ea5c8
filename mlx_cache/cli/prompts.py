"""The commands that load a model, but generate nothing."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mlx_cache.api.prompts import open_prompt, replace_earlier_days, warm
from mlx_cache.cli import flags, folder, prompt_forms, repin
from mlx_cache.cli.output import describe, prefill_bar, print_json, printable, visible
from mlx_cache.engine.drafts.trial import draft_verdict
from mlx_cache.errors import CacheError, InputError
from mlx_cache.models.batching.batches import batching_verdict
from mlx_cache.models.options import Options
from mlx_cache.models.probe import Layout, checkpoint_nbytes
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.room import can_begin
from mlx_cache.sizes import format_size
from mlx_cache.store import PrefixStore
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.backends.tensors import total_nbytes

_REQUEST_FLAGS = flags.STATE_FLAGS | {"draft_model", "num_draft_tokens"}


def run_warm(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--pin", action="store_true", help="never evict it")
    repin.add_flags(parser)
    args = _parse_with_text_file(parser, argv)
    if args.repin:
        repin.run(args)
        return
    if args.id is not None:
        raise InputError("--id names a pin for --repin")
    model, tokenizer, tokens = flags.load_with_prompt(args)
    options = flags.state_options(args) | flags.draft_options(args, model, tokenizer)
    # What is only in memory would end with this command.
    opened = flags.open_cache(args, model, tokenizer, memory_limit=0)
    with opened as (manager, tracked), prefill_bar() as on_step:
        request, store = open_prompt(manager, tracked, tokens, options), manager.store
        together = request.runner.ranks.together
        with together():  # without a pin, a part of the prompt will do
            if not (args.pin or request.refusal or can_begin(store, request)):
                raise CacheError(f"nothing could be stored: {_why_no_room(args, store)}")
        try:
            warm(manager, request, on_step, pin=args.pin)
        except CacheError as error:
            if request.refusal or type(error) is not CacheError or request.runner.ranks.size > 1:
                raise  # its cause may be neither this rank's folder nor its limit
            raise CacheError(f"cannot pin the prompt: {_why_no_room(args, store)}") from error
        if args.pin:
            replace_earlier_days(manager, request, is_pinned=True)
        store.flush()
        with together():
            if request.refusal or not request.explain().reuse.matched_tokens:
                why = request.refusal or _why_no_room(args, store)
                raise CacheError(f"nothing could be stored: {why}")
        store.enforce_disk_limit()  # so that the report says what stays
        stored = request.explain_on_all_ranks().reuse
        storable_tokens = min(len(tokens), request.runner.schedule.quantize_from or len(tokens))
        is_cut = stored.matched_tokens < storable_tokens
        reason = _why_no_room(args, store) if is_cut else stored.reason
    if args.json:
        print_json(
            asdict(request.reuse) | {"stored_tokens": stored.matched_tokens, "pinned": args.pin}
        )
    else:
        done = "Pinned" if args.pin else "Stored"
        why = f" ({reason})" if reason else ""
        print(f"{done} {stored.matched_tokens:,} of {len(tokens):,} tokens{why}.")


def _why_no_room(args: argparse.Namespace, store: PrefixStore) -> str:
    """Say whether the folder or its limit has kept a prompt out."""
    stats = store.stats()
    if stats["disk_faults"]:  # the first of which has been logged, with its cause
        return f"the folder {args.cache_dir} cannot be written. Give another --cache-dir"
    pinned = " beside what is pinned" if store.pins() else ""
    limit = format_size(stats["disk_limit"])
    return f"it does not fit{pinned} in the folder's limit of {limit}. Give a larger --disk-limit"


def run_unpin(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--id", help="the prompt's id in ls, in place of a model and a prompt")
    args = _parse_with_text_file(parser, argv)
    if args.id is not None and prompt_forms.is_given(args):
        raise InputError("--id names the prompt, so it cannot be combined with another")
    num_tokens = _unpin_prompt(args) if args.id is None else folder.unpin_by_id(args)
    if args.json:
        print_json({"prompt_tokens": num_tokens})
    else:
        print(f"Unpinned {num_tokens:,} tokens.")


def _unpin_prompt(args: argparse.Namespace) -> int:
    with _looking_up(args) as (manager, request):
        if not request.unpin() | replace_earlier_days(manager, request, is_pinned=False):
            raise InputError(
                "that prompt is not pinned. Give the flags that warm was given, or its --id from ls"
            )
    return len(request.tokens)


@contextlib.contextmanager
def _looking_up(args: argparse.Namespace) -> Iterator[tuple[StoreManager, CachedRequest[Any]]]:
    """Open the prompt for a command that stores nothing, and so must evict nothing."""
    model, tokenizer, tokens = flags.load_with_prompt(args)
    with flags.open_cache(args, model, tokenizer, disk_limit=None) as (manager, tracked):
        options = flags.state_options(args) | flags.draft_options(args, model, tokenizer)
        yield manager, open_prompt(manager, tracked, tokens, options)


def run_explain(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    args = flags.parse_with_model(parser, argv, _REQUEST_FLAGS)
    with _looking_up(args) as (_, request):
        found = request.explain_on_all_ranks()
    texts = found.texts(request.runner.tokenizer)
    if args.json:
        print_json(asdict(found.reuse) | texts)
        return
    print(f"{describe(found.reuse, 'Would reuse')}.")
    if found.prompt_after and found.stored_after:
        shown = {name: visible(text or "") for name, text in texts.items()}
        print(f"\nboth end with    …{shown['shared']}")
        print(f"then this prompt  {shown['prompt_after']}…")
        print(f"then the stored   {shown['stored_after']}…")
        if shown["difference"]:
            print(f"the difference    {shown['difference']}")


def run_inspect(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    flags.add_dtype(parser)
    flags.add_folder(parser)  # unused, but a script may give every command the same flags
    args = flags.parse_with_model(parser, argv, {*flags.MODEL_FLAGS, "max_kv_size"})
    model = flags.load(args)[0]
    runner = MLXRunner(TrackedModel(model, MLXBackend()), Options(max_kv_size=args.max_kv_size))
    layout, verdict = runner.target.layout, batching_verdict(runner)
    (drafts := draft_verdict(runner)).measure(runner)
    layers = [
        {"layer": c.layer_idx, "cache": str(c), "sliceable": c.supports_block_slicing}
        for c in layout.config.layer_configs
    ]
    a_token = total_nbytes(layout.rows or {})
    a_checkpoint = checkpoint_nbytes(model, args.max_kv_size, layout)
    limit, storage = runner.refusal(1), _storage(layout)
    if split := layout.split_limit:
        limit = f"past token {split.num_tokens}, only the same prompt is reused: {split.cause}"
    if args.json:
        sizes = {"bytes_per_token": a_token, "bytes_per_checkpoint": a_checkpoint}
        facts = {"model": args.model, "layers": layers, **sizes, "storage": storage, "limit": limit}
        costs = None if drafts.refusal else dict(drafts.costs.points)
        facts["drafts"] = {"refusal": drafts.refusal, "pass_costs": costs}
        batching = {"way": verdict.batching, "reason": verdict.reason}
        print_json(facts | {"batching": batching | {"padding_refusal": verdict.padding_refusal}})
        return
    noun = "window" if layout.window else "checkpoint"
    checkpoints = f"{format_size(a_checkpoint)} a {noun}" if a_checkpoint else "no checkpoints"
    print(printable(args.model))
    for cache, alike in itertools.groupby(layers, lambda layer: layer["cache"]):
        first, *rest = (layer["layer"] for layer in alike)
        place = f"layers {first} to {rest[-1]}" if rest else f"layer {first}"
        print(f"  {place:<18}{printable(cache)}")
    print(f"Stored as {storage}.")
    print(
        f"{format_size(a_token)} a token; {checkpoints}." + (f" Limit: {limit}." if limit else "")
    )
    print(f"Batching is {verdict.describe()}")
    print(f"Drafts are {drafts.describe()}.")


def _storage(layout: Layout) -> str:
    if not layout.needs_checkpoint:
        return "rows"
    if layout.window:
        return "rows, for the windows too"
    if layout.segmented:
        return "checkpoints, captured inside one pass"
    return "checkpoints, each of which cuts the prefill: this model cannot run in segments"


def _parse_with_text_file(parser: argparse.ArgumentParser, argv: list[str]) -> Any:
    parser.add_argument("file", nargs="?", help="a text file with the prompt, as for --prompt-file")
    args = flags.parse_with_model(parser, argv, _REQUEST_FLAGS)
    args.prompt_file = args.prompt_file or args.file
    return args
