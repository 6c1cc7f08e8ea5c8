"""Caches across denoising steps: for a diffusion language model, and for an image model."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from mlx_cache.bench.diffusion import llada
from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.subject import positive
from mlx_cache.dependencies import require
from mlx_cache.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", choices=("llada", "images"), help="one table")
    add("--seeds", type=positive, default=5, help="how many images (default: 5)")
    add("--plot", type=Path, metavar="FILE", help="draw the images, as a PNG or SVG")


def run(args: Namespace, progress: Progress) -> list[Table]:
    if args.plot and args.only == "llada":
        raise InputError("--plot draws the image model's samples, which --only llada skips")
    if args.plot:
        require("diffusers", extra="diffusers", purpose="--plot")
    tables = [] if args.only == "images" else [llada.measure(progress)]
    return tables if args.only == "llada" else [*tables, _measure_images(args, progress)]


def _measure_images(args: Namespace, progress: Progress) -> Table:
    if not (find_spec("torch") and find_spec("diffusers")):
        note = "Skipped: it needs torch and diffusers. Run: pip install '.[diffusers]'"
        return Table("Output reuse: a pretrained image model", note=note)
    from mlx_cache.bench.diffusion import images

    return images.measure(*images.load(), args.seeds, args.plot, progress)
