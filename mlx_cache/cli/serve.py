"""``mlx-cache serve``."""

import argparse

from mlx_cache.cli import flags
from mlx_cache.loading.models import start_mlx


def run_serve(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.allow_abbrev = False
    parser.epilog = "Every flag of mlx_lm.server is taken too:\n"
    flags.add_cache(parser)
    if {"-h", "--help"} & set(argv):
        parser.print_help()
    args, others = parser.parse_known_args([word for word in argv if word not in ("-h", "--help")])
    if urls := [word for word in others if "://" in word and "@" in word]:
        parser.error(f"{urls[0]} is not the value of --remote")  # mlx-lm's parser would repeat it
    options = flags.cache_options(args)
    start_mlx()
    from mlx_cache.frontends.server import serve

    serve(["--help"] if {"-h", "--help"} & set(argv) else others, args.dtype, **options)
