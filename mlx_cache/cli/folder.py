"""The commands that look after a cache folder. They load no model, and create no folder."""

import argparse
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mlx_cache.cli import flags
from mlx_cache.cli.folder_report import SECONDS, print_listing, print_totals
from mlx_cache.cli.output import counted, print_json, printable
from mlx_cache.errors import CacheError, InputError
from mlx_cache.sizes import format_size, parse_disk_size
from mlx_cache.store.tiers.base import Origin, TierError
from mlx_cache.store.tiers.disk import listing, stale, upkeep, verifying
from mlx_cache.store.tiers.disk.folder import Folder
from mlx_cache.store.tiers.disk.index import IndexRow
from mlx_cache.store.tiers.entry import Kind
from mlx_cache.store.tiers.eviction import eviction_rank

T = TypeVar("T")
_Lines = list[dict[str, Any]]
_Contents = tuple[list[IndexRow], listing.PinnedPaths]

_NOTHING: _Contents = [], {}
_MIN_ID_DIGITS = 4
_DTYPES = ("bfloat16", "float16", "float32")


def run_ls(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    args = _parse(parser, argv)
    models, prompts = _on_folder(args, _list, (_Lines(), _Lines()))
    if args.json:
        print_json({"models": models, "prompts": prompts})
    elif prompts:
        print_listing(models, prompts)
    else:
        print(f"Nothing is stored in {printable(args.cache_dir)}.")


def run_stats(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    args = _parse(parser, argv)
    rows, pins = _on_folder(args, _contents, _NOTHING)
    nbytes = _on_folder(args, lambda folder: folder.read(folder.nbytes), 0)
    blocks = [row for row in rows if row.kind == Kind.BLOCK]
    totals = {
        "cache_dir": args.cache_dir,
        "bytes": nbytes,
        "pinned_bytes": sum(row.nbytes for row in rows if row.pinned),
        "models": len({row.model for row in rows}),
        "prompts": len(listing.stored_prompts(rows, pins)),
        "tokens": sum(row.entry.num_tokens for row in blocks),
        "blocks": sum(row.kind != Kind.CHECKPOINT for row in rows),
        "checkpoints": sum(row.kind == Kind.CHECKPOINT for row in rows),
        "hits": sum(row.hits for row in blocks if not row.start),
    }
    if args.json:
        print_json(totals)
    else:
        print_totals(totals)


def run_verify(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "The exit status is 1 if something is wrong and was not repaired."
    parser.add_argument(
        "--repair", action="store_true", help="remove bad files, and mend the index"
    )
    args = _parse(parser, argv)
    if not Folder(args.cache_dir).files.root.is_dir():
        raise InputError(f"there is no cache in {printable(args.cache_dir)}")
    problems = _on_folder(
        args, lambda folder: verifying.verify(folder, repair=args.repair), list[str]()
    )
    if args.json:
        print_json(
            {"ok": not problems, "problems": problems, "repaired": args.repair and bool(problems)}
        )
    elif problems:
        advice = "repaired" if args.repair else "run again with --repair"
        print(*map(printable, problems), f"Problems: {len(problems)} ({advice}).", sep="\n")
    else:
        print("The files and the index are sound.")
    return int(bool(problems) and not args.repair)


def run_prune(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    add = parser.add_argument
    add("--max-size", metavar="SIZE", help="evict the least recently used, down to e.g. 10GB")
    add("--older-than", metavar="AGE", help="remove what was last used over e.g. 12h or 30d ago")
    add(
        "--model",
        help="remove this model's entries (with --older-than, its old ones), as ls names it",
    )
    add("--dtype", choices=_DTYPES, help="remove the entries of this dtype")
    add(
        "--stale",
        action="store_true",
        help="remove what another version of mlx-lm or transformers made, pinned or not",
    )
    add("--id", help="remove what only this prompt needs, by its id in ls")
    add("--pinned", action="store_true", help="remove pinned entries too")
    add("--dry-run", action="store_true", help="say what would be removed, and remove nothing")
    args = _parse(parser, argv)
    names = ("max_size", "older_than", "model", "dtype", "stale", "id")
    given = [flags.flag(name) for name in names if getattr(args, name) not in (None, False)]
    if not given:
        raise InputError(
            "say what to prune: --max-size, --older-than, --model, --dtype, --stale or --id"
        )
    if "--max-size" in given and (others := [f for f in given[1:] if f != "--older-than"]):
        raise InputError(
            f"--max-size is for the whole folder, so it cannot be combined with {others[0]}"
        )
    if "--id" in given[1:]:
        raise InputError(f"--id names one prompt, so it cannot be combined with {given[0]}")
    max_nbytes = None if args.max_size is None else parse_disk_size(args.max_size, "--max-size")
    max_age_s = None if args.older_than is None else _parse_age(args.older_than)

    def prune(folder: Folder) -> list[IndexRow]:
        return upkeep.prune(
            folder,
            max_nbytes=max_nbytes,
            max_age_s=max_age_s,
            model=args.model and _stored_name(folder, args.model),
            among=_keys_by_origin(folder, args) if args.stale or args.dtype else None,
            pinned_too=args.pinned or args.stale,
            dry_run=args.dry_run,
        )

    if args.id is None:
        _report_removal(args, _on_folder(args, prune, []))
    else:
        _prune_prompt(args)


def whole_id(args: argparse.Namespace) -> str:
    """Return the id of the one prompt that ``--id`` names."""
    return _prompt_by_id(args)[0].id


def unpin_by_id(args: argparse.Namespace) -> int:
    """Unpin the prompt that ``--id`` names, and return its length."""
    prompt = _prompt_by_id(args)[0]
    if not _on_folder(args, lambda folder: upkeep.unpin(folder, prompt.key), False):
        raise InputError(f"the prompt {prompt.id} is not pinned")
    return prompt.tokens


def run_clear(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.epilog = "Pinned entries go too. Files that mlx-cache did not write stay."
    args = _parse(parser, argv)
    _report_removal(args, _on_folder(args, upkeep.clear, []))


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    flags.add_folder(parser)
    flags.add_json(parser)
    return parser.parse_args(argv)


def _on_folder(args: argparse.Namespace, action: Callable[[Folder], T], if_absent: T) -> T:
    folder = Folder(args.cache_dir)
    try:
        return action(folder) if folder.files.root.is_dir() else if_absent
    except (TierError, OSError) as error:
        raise CacheError(str(error)) from error
    finally:
        folder.close()


def _contents(folder: Folder) -> _Contents:
    return folder.read(lambda index: (index.rows(), listing.pinned_paths(folder, index)))


def _list(folder: Folder) -> tuple[_Lines, _Lines]:
    """Return a line for each model in each library and dtype, and one for each prompt."""
    rows, pins = _contents(folder)
    origins, is_stale = listing.origins(folder, rows), functools.cache(stale.is_stale)

    def owner(row: IndexRow) -> tuple[str, str, str]:
        return row.model, *origins.get(row.key, Origin())[:2]

    models: dict[tuple[str, str, str], dict[str, Any]] = {}
    prompts = []
    for prompt in listing.stored_prompts(rows, pins):
        last, label = prompt.last, folder.label(prompt.last.key)
        model, library, dtype = owner(last)
        made = {"model": model, "library": library, "dtype": dtype, "stale": is_stale(library)}
        totals = {"prompts": 0, "bytes": 0, "pinned_bytes": 0, "age_s": prompt.age_s, "hits": 0}
        totals = models.setdefault(owner(last), made | totals)
        totals["prompts"] += 1
        totals["hits"] += last.hits
        size = {"tokens": prompt.tokens, "bytes": prompt.nbytes}
        use = {"age_s": prompt.age_s, "hits": last.hits, "pinned": prompt.pinned}
        is_own = last.entry.end == prompt.tokens  # or a longer prompt's block has taken its place
        text = {"opening": label.opening if label else "", "preview": last.preview * is_own}
        prompts.append({"id": prompt.id} | made | size | use | text)
    for row in rows:
        if owner(row) in models:
            models[owner(row)]["bytes"] += row.nbytes
            models[owner(row)]["pinned_bytes"] += row.nbytes * row.pinned
    return list(models.values()), prompts


def _keys_by_origin(folder: Folder, args: argparse.Namespace) -> set[bytes]:
    is_stale = functools.cache(stale.is_stale)
    return {
        key
        for key, origin in listing.origins(folder, _contents(folder)[0]).items()
        if args.dtype in (None, origin.dtype.partition(" ")[0])
        and (not args.stale or is_stale(origin.library))
    }


def _prompt_by_id(
    args: argparse.Namespace,
) -> tuple[listing.StoredPrompt, list[IndexRow], listing.PinnedPaths]:
    """Return the prompt that ``--id`` names, and all of the folder's rows and pins."""
    digits = args.id.strip().lower()
    if not re.fullmatch(f"[0-9a-f]{{{_MIN_ID_DIGITS},64}}", digits):
        raise InputError(
            f"--id is no id: {args.id!r}. Give one that ls shows, or its first "
            f"{_MIN_ID_DIGITS} or more digits"
        )
    rows, pins = _on_folder(args, _contents, _NOTHING)
    found = [p for p in listing.stored_prompts(rows, pins) if p.key.hex().startswith(digits)]
    if not found:
        raise InputError(f"no prompt has the id {digits}. An id changes as its conversation grows")
    if len(found) > 1:
        raise InputError(f"{len(found)} prompts have an id that begins with {digits}: give more")
    return found[0], rows, pins


def _prune_prompt(args: argparse.Namespace) -> None:
    prompt, rows, pins = _prompt_by_id(args)
    if prompt.pinned and not args.pinned:
        raise InputError(f"the prompt {prompt.id} is pinned: add --pinned to remove it")
    keys = listing.own_keys(prompt, rows, pins)

    def prune(folder: Folder) -> list[IndexRow]:
        own = sorted((row for row in rows if row.key in keys), key=eviction_rank)
        if args.dry_run:
            return own
        if prompt.pinned:
            upkeep.unpin(folder, prompt.key)
        return upkeep.remove_unused(folder, [row._replace(pinned=0) for row in own])

    _report_removal(args, _on_folder(args, prune, []))
    if prompt.last.key not in keys and not args.json:
        print("Its tokens stay, since a longer or a pinned prompt needs their blocks.")


def _stored_name(folder: Folder, given: str) -> str:
    names = {row.model for row in folder.read(lambda index: index.rows())}
    is_folder = given.startswith(("/", ".", "~")) or os.path.isdir(given)
    for name in (given, Path(given).name if is_folder else given):  # a folder is listed by its name
        if name in names:
            return name
    stored = ", ".join(map(printable, sorted(names))) or "none"
    raise InputError(f"no model named {given!r} is in the cache. Those that are: {stored}")


def _parse_age(text: str) -> float:
    # A capital M could be months, so it is not taken for minutes.
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?!M$|ms$)([A-Za-z]+?)s?", text.strip())
    word = found[2].lower() if found else ""
    for unit, seconds in SECONDS.items():
        if found and (unit.startswith(word) or word == unit[0] + unit[-1]):
            return float(found[1]) * seconds
    raise InputError(
        f"--older-than is no age: {text!r}. Give a number and s, m, h, d or w, like 30d"
    )


def _report_removal(args: argparse.Namespace, removed: list[IndexRow]) -> None:
    nbytes = sum(row.nbytes for row in removed)
    if args.json:
        print_json({"removed_files": len(removed), "removed_bytes": nbytes})
    else:
        verb = "Would remove" if getattr(args, "dry_run", False) else "Removed"
        print(f"{verb} {counted(len(removed), 'file')}, {format_size(nbytes)}.")
