"""A TorchEngine hit, beside deep-copying a stored DynamicCache."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

from mlx_cache.bench.report import Progress, Spread, Table, in_turn, milliseconds
from mlx_cache.bench.subject import positive
from mlx_cache.errors import CacheError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="cpu", help="cpu or cuda")
    add("--tokens", type=positive, default=4000)
    add("--layers", type=positive, default=28, help="each of 8 heads × 128, float16 (default: 28)")
    add("--repeats", type=positive, default=7)


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    from mlx_cache.api.torch_engine import TorchEngine
    from mlx_cache.models.torch.cache import new_cache
    from mlx_cache.store.backends.torch import TorchBackend, torch

    device = TorchBackend(args.device).device
    import transformers

    progress(f"Hits on {device}")
    size = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "head_dim": 128}
    config = transformers.LlamaConfig(num_hidden_layers=args.layers, num_attention_heads=8, **size)
    model = transformers.LlamaForCausalLM(config).to(device, torch.float16)
    tokens, stored = [at % 256 for at in range(args.tokens)], new_cache(config)
    rows = torch.randn(1, 8, args.tokens, 128).to(device, torch.float16)
    for idx in range(args.layers):
        stored.update(rows, rows, idx)
    nbytes = 2 * args.layers * rows.nbytes

    def finished(work: Callable[..., Any], *arguments: Any) -> Any:
        result = work(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result

    with TorchEngine(model, memory_limit=3 * nbytes) as engine:
        engine.commit(tokens, stored)

        def hit() -> Any:
            found = engine.fetch([*tokens, 0])
            if found.reuse.cached_tokens != args.tokens:
                raise CacheError(f"expected a whole hit, not {found.reuse}")
            return found

        def next_turn() -> float:
            engine.prefill(tokens)
            return milliseconds(finished, hit)

        ways: dict[str, Callable[[], float]] = {
            "TorchEngine: the next turn": next_turn,
            "TorchEngine: a branch from shared blocks": lambda: milliseconds(finished, hit),
            "deepcopy of a DynamicCache": lambda: milliseconds(finished, copy.deepcopy, stored),
        }
        times = in_turn(list(ways.values()), lambda way, _: way(), args.repeats)
    title = f"Restoring {args.tokens:,} tokens ({nbytes / 1e6:,.0f} MB) on {device}"
    pairs = zip(ways, times, strict=True)
    return [Table(title, [{"way": name, "ms": Spread.of(ms)} for name, ms in pairs])]
