"""Caches across denoising steps: for diffusion language models, and for a flow model."""

from argparse import ArgumentParser, Namespace

from mlx_cache.bench.report import Progress, Table
from mlx_cache.errors import InputError
from mlx_cache.loading.models import start_mlx


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--only", choices=("features", "llada", "blocks", "outputs"), help="print one table"
    )
    parser.add_argument("--texts", type=int, default=20, help="texts to infill (default: all 20)")
    parser.add_argument("--seeds", type=int, default=5, help="flow models to train (default: 5)")
    parser.add_argument(
        "--train-steps", type=int, default=300, help="updates of each flow model (default: 300)"
    )
    parser.add_argument(
        "--threshold", type=float, default=0.05, help="drift that ends reuse (default: 0.05)"
    )


def run(args: Namespace, progress: Progress) -> list[Table]:
    start_mlx()
    from mlx_cache.bench.diffusion import flow, language, roberta, shaped
    from mlx_cache.inputs import checks

    texts = language.load_texts()
    if checks.whole("--texts", args.texts) > len(texts):
        raise InputError(f"--texts must be at most {len(texts)}, not {args.texts}")
    checks.whole("--seeds", args.seeds)
    checks.whole("--train-steps", args.train_steps)
    checks.non_negative("--threshold", args.threshold)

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
    return tables
