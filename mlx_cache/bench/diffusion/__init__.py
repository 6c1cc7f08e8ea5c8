"""Caches across denoising steps: for diffusion language models, a flow model and an image model."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from mlx_cache import checks
from mlx_cache.bench.diffusion import flow, language, roberta, shaped
from mlx_cache.bench.needles import paragraphs
from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.subject import positive
from mlx_cache.dependencies import require
from mlx_cache.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", choices=("features", "llada", "blocks", "outputs", "images"), help="one table")
    add("--texts", type=positive, default=20, help="texts to infill (default: all 20)")
    add("--seeds", type=positive, default=5, help="flow models, and images (default: 5)")
    add("--train-steps", type=positive, default=300, help="of each flow model (default: 300)")
    add("--threshold", type=float, default=0.05, help="for FlowCache's rule (default: 0.05)")
    add("--plot", type=Path, metavar="FILE", help="draw the images, as a PNG or SVG")


def run(args: Namespace, progress: Progress) -> list[Table]:
    if args.texts > len(texts := paragraphs()):
        raise InputError(f"--texts must be at most {len(texts)}, not {args.texts}")
    checks.non_negative("--threshold", args.threshold)
    if args.plot and args.only not in (None, "images"):
        raise InputError(f"--plot draws the image model's samples, which --only {args.only} skips")
    if args.plot:
        require("diffusers", extra="diffusers", purpose="--plot")

    tables = []
    if args.only in (None, "features"):
        progress(f"loading {roberta.NAME}")
        tables.append(language.measure(*roberta.load_roberta(), texts[: args.texts], progress))
    if args.only in (None, "llada"):
        tables.append(shaped.measure_llada(progress))
    if args.only in (None, "blocks"):
        tables.append(shaped.measure_blocks(progress))
    if args.only in (None, "outputs"):
        tables.append(flow.measure(args.seeds, args.train_steps, args.threshold, progress))
    if args.only in (None, "images"):
        tables.append(_measure_images(args, progress))
    return tables


def _measure_images(args: Namespace, progress: Progress) -> Table:
    if not (find_spec("torch") and find_spec("diffusers")):
        note = "Skipped: it needs torch and diffusers. Run: pip install '.[diffusers]'"
        return Table("Output reuse: a pretrained image model", note=note)
    from mlx_cache.bench.diffusion import images

    return images.measure(*images.load(), args.seeds, args.threshold, args.plot, progress)
