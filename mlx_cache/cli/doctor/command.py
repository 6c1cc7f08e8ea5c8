"""``mlx-cache doctor``."""

import argparse
import contextlib
import io
import math
from dataclasses import asdict
from typing import Any

from mlx_cache import checks
from mlx_cache.cli import flags
from mlx_cache.cli.doctor.decode_ways import Timing
from mlx_cache.cli.doctor.examination import Report, examine
from mlx_cache.cli.doctor.finding import Finding
from mlx_cache.cli.output import print_json, print_table, printable
from mlx_cache.models.ranks import launched_ranks

_LEAST_TOKENS = 64


def run_doctor(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    flags.add_model(parser, flags.MODEL_FLAGS)
    flags.add_dtype(parser)
    parser.add_argument(
        "--prompt-tokens",
        type=int,
        metavar="N",
        help="the test prompt's length (default: 300, or enough to fill a window of up to 1,024)",
    )
    args = parser.parse_args(argv)
    if args.prompt_tokens is not None:
        checks.whole("--prompt-tokens", args.prompt_tokens, _LEAST_TOKENS)

    report, ranks = examine(*flags.load(args), args.prompt_tokens), launched_ranks()
    if ranks.size > 1:
        report.setting["rank"] = f"{ranks.rank} of {ranks.size}"
    if args.json:
        each = ranks.gather(_as_json(report))
        everyone = {"ranks": each, "passed": all(own["passed"] for own in each)}
        print_json(each[0] | (everyone if ranks.size > 1 else {}))
    elif ranks.size == 1:
        _print(report)
    else:
        with contextlib.redirect_stdout(io.StringIO()) as text:
            _print(report)
        print(*ranks.gather(text.getvalue()), sep="\n", end="")
    return int(any(ranks.gather(bool(report.failures))))


def _as_json(report: Report) -> dict[str, Any]:
    return {
        **report.setting,
        "noise": report.noise,
        "tolerance": report.tolerance,
        "decode_steps": list(map(asdict, report.timings)),
        "serve_batching": report.advice,
        "checks": [{"check": name, **_plain(found)} for name, found in report.findings.items()],
        "passed": not report.failures,
    }


def _print(report: Report) -> None:
    for name, value in report.setting.items():
        print(f"{name:<13}{printable(value)}")
    print_table("", ({"check": name, **_cells(found)} for name, found in report.findings.items()))
    print(
        f"Differences are in log-probability, and may be up to {report.tolerance:.1e}. With "
        f"the prefill split elsewhere, mlx-lm differs from itself by {report.noise:.1e}."
    )
    print_table("A decode step of four sequences", map(_timing_cells, report.timings))
    print(f"On this device, use: mlx-cache serve --batching {report.advice}")
    print(f"FAIL: {'; '.join(report.failures)}." if report.failures else "PASS")


def _timing_cells(timing: Timing) -> dict[str, str]:
    lengths = ", ".join(map(str, timing.lengths))
    return {"tokens": lengths} | {way: f"{ms:.1f} ms" for way, ms in timing.step_ms.items()}


def _plain(finding: Finding) -> dict[str, Any]:
    """Turn a finding into JSON's types, which have no NaN or infinity."""
    is_finite = math.isfinite(finding.difference or 0)
    return asdict(finding) | ({} if is_finite else {"difference": None})


def _cells(finding: Finding) -> dict[str, str]:
    has_prompt = finding.prompt_tokens is not None
    return {
        "result": finding.result,
        "reused": f"{finding.cached_tokens} of {finding.prompt_tokens}" if has_prompt else "",
        "largest difference": "" if finding.difference is None else f"{finding.difference:.1e}",
        "speed-up": f"{finding.speedup:.1f}×" if finding.speedup else "",
        "note": finding.note,
    }
