"""mlx-cache serve beside plain mlx_lm.server, with the same clients."""

import argparse
import tempfile
from pathlib import Path

from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.serve import ahead, chats, drafts, history, memory, overlap, ranks, schema
from mlx_cache.bench.serve.layouts import layouts
from mlx_cache.bench.subject import add_model_arguments, add_template_arguments, positive
from mlx_cache.errors import InputError

_PARTS = {
    "workloads": chats.compare,
    "ahead": ahead.compare,
    "history": history.compare,
    "overlap": overlap.compare,
    "drafts": drafts.compare,
    "memory": memory.under_bound,
    "longest": memory.longest_prompt,
    "schema": schema.compare,
    "ranks": ranks.compare,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_template_arguments(parser)
    add = parser.add_argument
    add("--only", choices=_PARTS, help="default: workloads and ahead")
    add("--all-layouts", action="store_true", help="run on each of the life-size layouts")
    about = "make prompts and replies N× shorter (not with workloads or ahead)"
    add("--shrink", type=positive, default=1, metavar="N", help=about)
    about = "rounds of overlap, drafts and ranks (default: %(default)s)"
    add("--repeats", type=positive, default=3, help=about)
    overlap.add_arguments(parser.add_argument_group("with --only overlap"))
    memory.add_arguments(parser.add_argument_group("with --only memory or longest"))


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    for name in ("peer", "library", "workloads"):
        if getattr(args, name) and args.only != "overlap":
            raise InputError(f"--{name} needs --only overlap")
    names = [args.only] if args.only else ["workloads", "ahead"]
    with tempfile.TemporaryDirectory() as folder:
        subjects = layouts(args, Path(folder))
        return [_PARTS[name](args, layout, progress) for layout in subjects for name in names]
