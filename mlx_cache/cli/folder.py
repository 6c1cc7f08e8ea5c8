"""The commands that look after a cache folder. They load no model, and create no folder."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from mlx_cache.cli import flags
from mlx_cache.cli.output import print_json, print_table, printable
from mlx_cache.errors import CacheError, InputError
from mlx_cache.inputs.sizes import format_size, parse_disk_size
from mlx_cache.tiers.base import TierError
from mlx_cache.tiers.disk import upkeep
from mlx_cache.tiers.disk.folder import Folder
from mlx_cache.tiers.disk.index import Row
from mlx_cache.tiers.entry import Kind

T = TypeVar("T")

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}


def run_ls(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    args = _parse(parser, argv)
    rows = _on_folder(args, lambda folder: folder.read(lambda index: index.rows()), list[Row]())
    prompts = upkeep.stored_prompts(rows)
    models: list[dict[str, Any]] = []
    for name in dict.fromkeys(prompt.model for prompt in prompts):
        own = [prompt for prompt in prompts if prompt.model == name]
        nbytes = sum(row.nbytes for row in rows if row.model == name)
        use = {"age_s": own[0].age_s, "hits": sum(prompt.hits for prompt in own)}
        models.append({"model": name, "prompts": len(own), "bytes": nbytes, **use})
    if args.json:
        print_json({"models": models, "prompts": [asdict(prompt) for prompt in prompts]})
    elif not prompts:
        print(f"Nothing is stored in {printable(args.cache_dir)}.")
    else:
        print_table("Models", map(_readable, models))
        print_table(
            "Prompts", (_readable(asdict(p)) for p in prompts), "Sizes include shared blocks."
        )


def run_stats(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    args = _parse(parser, argv)
    rows, nbytes = _on_folder(
        args, lambda f: f.read(lambda i: (i.rows(), f.nbytes(i))), (list[Row](), 0)
    )
    blocks = [row for row in rows if row.kind == Kind.BLOCK]
    totals = {
        "cache_dir": args.cache_dir,
        "bytes": nbytes,
        "pinned_bytes": sum(row.nbytes for row in rows if row.pinned),
        "models": len({row.model for row in rows}),
        "prompts": len(upkeep.stored_prompts(rows)),
        "tokens": sum(row.entry.num_tokens for row in blocks),
        "blocks": sum(row.kind != Kind.CHECKPOINT for row in rows),
        "checkpoints": sum(row.kind == Kind.CHECKPOINT for row in rows),
        "hits": sum(row.hits for row in blocks if not row.start),
    }
    if args.json:
        print_json(totals)
        return
    for name, value in _readable(totals).items():
        print(f"{name:<13}{printable(value)}")


def run_verify(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "The exit status is 1 if something is wrong and was not repaired."
    parser.add_argument(
        "--repair", action="store_true", help="remove bad files, and mend the index"
    )
    args = _parse(parser, argv)
    if not Folder(args.cache_dir).files.root.is_dir():
        raise InputError(f"there is no cache in {printable(args.cache_dir)}")
    problems = _on_folder(
        args, lambda folder: upkeep.verify(folder, repair=args.repair), list[str]()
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
    add("--pinned", action="store_true", help="remove pinned entries too")
    add("--dry-run", action="store_true", help="say what would be removed, and remove nothing")
    args = _parse(parser, argv)
    if args.max_size is None and args.older_than is None and args.model is None:
        raise InputError("say what to prune: --max-size, --older-than or --model")
    if args.max_size is not None and args.model is not None:
        raise InputError(
            "--max-size is for the whole folder, so it cannot be combined with --model"
        )
    max_nbytes = None if args.max_size is None else parse_disk_size(args.max_size, "--max-size")
    max_age_s = None if args.older_than is None else _parse_age(args.older_than)

    def prune(folder: Folder) -> list[Row]:
        model = args.model and _stored_name(folder, args.model)
        return upkeep.prune(
            folder,
            max_nbytes=max_nbytes,
            max_age_s=max_age_s,
            model=model,
            pinned_too=args.pinned,
            dry_run=args.dry_run,
        )

    _report_removal(args, _on_folder(args, prune, []))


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
    for unit, seconds in _SECONDS.items():
        if found and (unit.startswith(word) or word == unit[0] + unit[-1]):
            return float(found[1]) * seconds
    raise InputError(
        f"--older-than is no age: {text!r}. Give a number and s, m, h, d or w, like 30d"
    )


def _readable(figures: dict[str, Any]) -> dict[str, Any]:
    readable = {}
    for name, value in figures.items():
        if name.endswith("bytes"):
            name, value = name.replace("bytes", "size"), format_size(value)
        elif name == "age_s":
            unit = next((u for u in reversed(_SECONDS) if value >= _SECONDS[u]), "second")
            name, value = "age", f"{value // _SECONDS[unit]:.0f}{unit[0]}"
        elif isinstance(value, bool):
            value = "yes" if value else ""
        readable[name.replace("_", " ")] = value
    return readable


def _report_removal(args: argparse.Namespace, removed: list[Row]) -> None:
    nbytes = sum(row.nbytes for row in removed)
    if args.json:
        print_json({"removed_files": len(removed), "removed_bytes": nbytes})
    else:
        verb = "Would remove" if getattr(args, "dry_run", False) else "Removed"
        print(f"{verb} {len(removed):,} files, {format_size(nbytes)}.")
