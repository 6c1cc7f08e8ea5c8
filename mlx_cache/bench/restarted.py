"""The new process in which the benchmark times a hit from disk. Its job is on standard input."""

import argparse
import json
import sys
import time
from pathlib import Path

from mlx_cache.bench.contestants import BenchRequest, Ours, Setting
from mlx_cache.bench.racing import Runner, warm_up
from mlx_cache.bench.subject import load_subject


def main() -> None:
    job = argparse.Namespace(**json.load(sys.stdin))
    model, tokenizer = load_subject(job)
    setting = Setting(model, tokenizer, Path(sys.argv[1]))
    warm_up(model)  # as before the cold run
    started = time.perf_counter()
    runner = Runner(Ours(setting))
    opening_ms = (time.perf_counter() - started) * 1e3
    reply = runner.serve(BenchRequest(job.tokens, 1))
    print(json.dumps([opening_ms + runner.first_token_ms[0], reply]))
