import sys

from mlx_cache.cli import main

raise SystemExit(main(["bench", *sys.argv[1:]]))
