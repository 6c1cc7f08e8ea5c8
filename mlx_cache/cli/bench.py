"""``mlx-cache bench``."""

import argparse
import importlib
import json
import os
import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from rich.console import Console
from rich.text import Text

from mlx_cache import outfile
from mlx_cache.bench.report import Cell, Table, figure
from mlx_cache.cli.output import print_table
from mlx_cache.dependencies import require
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import start_mlx

# Each is a module of mlx_cache.bench with `add_arguments` and `run`. The first is the default.
_BENCHMARKS = (
    "requests",
    "batch",
    "score",
    "store",
    "serve",
    "torch",
    "decode",
    "drafts",
    "compress",
    "diffusion",
    "vlm",
)


def run_bench(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    named = bool(argv) and argv[0] in _BENCHMARKS
    name = argv[0] if named else _BENCHMARKS[0]
    if name != "torch":
        start_mlx()
    benchmark = importlib.import_module(f"mlx_cache.bench.{name}")
    parser.prog += f" {name}" if named else ""
    parser.description = (benchmark.__doc__ or "").partition("\n")[0]
    parser.epilog = f"Benchmarks, each with its own --help: {', '.join(_BENCHMARKS)}."
    benchmark.add_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    if name == "requests":
        parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them as a PNG or SVG")
    args = parser.parse_args(argv[named:])
    plot = getattr(args, "plot", None)
    for path in filter(None, (args.json, plot)):
        outfile.require_writable(path)
    if plot and args.json and plot.resolve() == args.json.resolve():
        raise InputError("--json and --plot name the same file")
    if plot:
        require("matplotlib", extra="plot", purpose="--plot")
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot must end in .png, .svg or .pdf: {plot}")

    console = Console(stderr=True)
    with console.status("Starting") as status:
        show = status.update if console.is_terminal else console.print
        tables: list[Table] = benchmark.run(args, lambda doing: show(Text(doing)))
    for table in tables:
        print_table(
            table.title, ({k: _cell(v) for k, v in row.items()} for row in table.rows), table.note
        )
    libraries = ["mlx", "mlx-lm", *(["mlx-vlm"] if name == "vlm" else [])]
    versions = {library: metadata.version(library) for library in libraries}
    machine = {
        "system": platform.system(),
        "cpu": platform.machine(),
        "cores": os.cpu_count(),
        **versions,
    }
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    if args.json:
        figures = {"machine": machine, "tables": list(map(asdict, tables))}
        args.json.write_text(json.dumps(figures, indent=1))
    if plot and name == "requests":
        from mlx_cache.bench.plot import draw

        draw(tables, plot)
    return int(any(map(_is_our_wrong_answer, (row for table in tables for row in table.rows))))


def _is_our_wrong_answer(row: dict[str, Cell]) -> bool:
    is_ours = str(row.get("cache", "mlx-cache")).startswith("mlx-cache")
    return is_ours and False in map(row.get, ("same tokens", "same text", "same scores"))


def _cell(value: Cell) -> str:
    if value is None or isinstance(value, bool):
        return {None: "–", True: "yes", False: "NO"}[value]
    return figure(value) if isinstance(value, float) else str(value)
