"""The store alone, on synthetic caches, through the public fetch and commit."""

import argparse

from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.store import hits, identity
from mlx_cache.bench.subject import at_least, positive
from mlx_cache.errors import InputError
from mlx_cache.store.tiers.base import TierError
from mlx_cache.store.tiers.remote import RemoteTier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=at_least(2), default=4000, help="a conversation's length (default: 4000)")
    add("--layers", type=positive, default=28, help="each of 8 heads × 128, float16 (default: 28)")
    add("--repeats", type=positive, default=7)
    add("--remote", metavar="URL", help="also restore from this Redis server, which it writes to")
    add("--only", choices=["hits", "memory", "identity"])
    add("--weights", default="4GB", metavar="SIZE", help="for --only identity (default: 4GB)")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    if args.remote:
        try:
            RemoteTier(args.remote).holds([bytes(32)])
        except TierError as error:
            raise InputError(f"cannot use --remote: {error}") from None
    if args.only == "identity":
        return [identity.time_hashing(args, progress)]
    parts = {"hits": hits.time_hits, "memory": hits.count_memory}
    return [measure(args, progress) for name, measure in parts.items() if args.only in (None, name)]
