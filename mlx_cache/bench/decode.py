"""Tokens a second with the compiled decode step, beside mlx-lm's generate_step.

Both decode greedily from the same prefilled cache, by turns. The compiled step's time includes
moving the state in and out, and growth. Its one-off cost is what its first request took longer
than the later ones: the trial, the traces, and the kernels that MLX had not built before.
"""

import argparse
import copy
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.bench.report import Cell, Progress, Spread, Table, in_turn, milliseconds
from mlx_cache.bench.subject import add_model_arguments, positive
from mlx_cache.bench.tiny import tiny_model
from mlx_cache.decode.compiled import compiled_decoding
from mlx_cache.models.loading.models import load_model

_TINY = ("llama", "gemma3_text", "qwen3_5")  # full attention, sliding windows, recurrent layers
_TINY_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, with_tiny=False)
    add = parser.add_argument
    add("--prompt-tokens", type=positive, default=100, help="length of the prompt")
    add("--max-tokens", type=positive, default=48, help="tokens that --model decodes")
    add("--repeats", type=positive, default=5)


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    pretrained = args.model, load_model(args.model, args.dtype)[0], args.max_tokens
    cases = [*((f"tiny {arch}", tiny_model(arch), _TINY_TOKENS) for arch in _TINY), pretrained]
    note = f"After a prompt of {args.prompt_tokens} tokens; median (range) of {args.repeats} runs."
    table = Table("Compiled decoding", note=note)
    for name, model, num_tokens in cases:
        progress(name)
        figures = measure(model, args.prompt_tokens, num_tokens, args.repeats)
        table.rows.append({"model": name, "tokens": num_tokens} | figures)
    return [table]


def measure(model: Any, prompt_tokens: int, num_tokens: int, repeats: int) -> dict[str, Cell]:
    prompt = mx.arange(prompt_tokens) % 256
    prefilled = make_prompt_cache(model)
    if prompt_tokens > 1:
        model(prompt[None, :-1], cache=prefilled)
        mx.eval([layer.state for layer in prefilled])
    answers = set()

    def stock(step: Any, cache: list[Any]) -> None:
        steps = generate_step(prompt[-1:], step, prompt_cache=cache, max_tokens=num_tokens)
        answers.add(tuple(token for token, _ in steps))
        mx.eval([layer.state for layer in cache])

    def compiled(step: Any, cache: list[Any]) -> None:
        with compiled_decoding(step, cache, fingerprint="unchanged") as stand_ins:
            stock(*stand_ins)
        mx.eval([layer.state for layer in cache])

    def rate(decode: Any, _round: int = 0) -> float:
        return num_tokens * 1e3 / milliseconds(decode, model, copy.deepcopy(prefilled))

    first_rate = rate(compiled)
    rate(stock)
    theirs, ours = in_turn([stock, compiled], rate, repeats)
    return {
        "generate_step, tokens/s": Spread.of(theirs),
        "compiled, tokens/s": Spread.of(ours),
        "speedup": Spread.of_ratios(ours, theirs),
        "compile, s": max(0.0, num_tokens / first_rate - num_tokens / Spread.of(ours).median),
        "same tokens": len(answers) == 1,
    }
