"""What KV compression costs and saves: retrieval, perplexity, peak memory and decode speed.

Every method prefills in four steps and decodes greedily, as a request does. A fact counts as found
if the reply's first tokens contain it.
"""

import argparse
import contextlib
import functools
import math
import random
import statistics
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_cache import CacheEngine, decode
from mlx_cache.bench.needles import FORMS, Needle, filler_text, needles
from mlx_cache.bench.report import Cell, Progress, Table
from mlx_cache.bench.subject import add_model_arguments, at_least, positive
from mlx_cache.decode.compression import check_compressible
from mlx_cache.models.loading.models import load_model

_NUM_STEPS = 4
_REPLY_TOKENS = 24
_LATE_TOKENS = 16  # a text's last tokens, which play the question's part for perplexity

# From a text, a question and mlx-lm's options to the reply's tokens, each with its logprobs.
Method = Callable[..., Generator[tuple[int, Any], None, None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, with_tiny=False)
    add = parser.add_argument
    add("--prompt-tokens", type=at_least(210), default=480, help="length of each prompt")
    add("--passkeys", type=positive, default=30, help="number of facts to find")
    add("--texts", type=at_least(0), default=4, help="number of texts for perplexity")
    add("--scored-tokens", type=positive, default=32, help="tokens scored in each text")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    model, tokenizer = load_model(args.model, args.dtype)
    if not tokenizer.has_chat_template:
        tokenizer.apply_chat_template = lambda chat, **_: chat[0]["content"] + "\n"
    return measure(model, tokenizer, args, progress)


def measure(
    model: Any, tokenizer: Any, args: argparse.Namespace, progress: Progress
) -> list[Table]:
    length, chance = args.prompt_tokens, random.Random(1)
    texts = [filler_text(tokenizer, length + args.scored_tokens, chance) for _ in range(args.texts)]
    methods = _methods(model, length)
    runs: dict[tuple[str, int], list[tuple[Needle, bool, float]]] = {m: [] for m in methods}
    for index, needle in enumerate(needles(tokenizer, args.passkeys, length)):
        progress(f"fact {index + 1} of {args.passkeys}")
        for key, method in methods.items():
            runs[key].append((needle, *_ask(method, needle, tokenizer)))
    rows: list[dict[str, Cell]] = []
    for (name, percent), method in methods.items():
        progress(f"perplexity: {name}")
        asked, found, peaks = zip(*runs[name, percent], strict=True)
        forms = [needle.form for needle, is_found in zip(asked, found, strict=True) if is_found]
        losses = [_loss(method, text[:length], text[length:]) for text in texts]
        rows.append(
            {
                "method": name,
                "bytes %": percent,
                "found": len(forms),
                **{form: forms.count(form) for form in FORMS},
                "perplexity": math.exp(statistics.mean(losses)) if losses else None,
                "peak MB": max(peaks) / 1e6,
            }
        )
    note = (
        f"{args.passkeys} prompts of {length} tokens, of each form by turns, and {args.texts} "
        f"texts with {args.scored_tokens} tokens scored. Asked later: the text was compressed "
        "before its question was known. Peak is what a request adds to the weights."
    )
    return [Table(f"KV compression: {args.model}", rows, note)]


def _methods(model: Any, length: int) -> dict[tuple[str, int], Method]:
    """Return each method, keyed by its name and the percentage of the cache that it keeps."""
    check_compressible(model, make_prompt_cache(model), decode.ImportanceCompressor(length))
    engine, stepped = CacheEngine(model), {"prefill_step_size": -(-length // _NUM_STEPS)}

    def stock(text: list[int], question: list[int], **options: Any) -> Any:
        return generate_step(mx.array(text + question), model, **stepped, **options)

    def ring(text: list[int], question: list[int], **options: Any) -> Any:
        # mlx-lm ignores max_kv_size for a model that has make_cache, so that is hidden from it.
        cache = make_prompt_cache(SimpleNamespace(layers=model.layers), length // 4)
        return stock(text, question, prompt_cache=cache, **options)

    def compressed(percent: int, **settings: Any) -> Method:
        compressor = decode.ImportanceCompressor(length * percent // 100, **settings)
        return lambda text, question, **options: engine.generate_step(
            text + question, compressor=compressor, **stepped, **options
        )

    def asked_later(percent: int) -> Method:
        budget, scorer = length * percent // 100, decode.OutlierScorer()
        compressor = decode.ImportanceCompressor(budget, scorer=scorer)
        return lambda text, question, **options: stock(
            [],
            question,
            prompt_cache=decode.compress_prompt(model, text, compressor, **stepped),
            **options,
        )

    # mlx-lm's own two ways need a plain transformer, and kv_bits heads made of whole groups.
    cache = make_prompt_cache(model)
    bits = 8 * model(mx.array([[0]]), cache=cache).itemsize
    is_plain = all(type(layer) is KVCache for layer in cache)
    group = math.gcd(64, *(rows.shape[3] for rows in cache[0].state[:2])) if is_plain else 64
    quantized = round(100 * (4 + 2 * bits / group) / bits)  # a group has a scale and a bias too
    methods: dict[tuple[str, int], Method] = {
        ("full cache", 100): stock,
        **{("compressed", percent): compressed(percent) for percent in (25, quantized, 10)},
        **{("asked later", percent): asked_later(percent) for percent in (50, 25)},
        ("random rows", 25): compressed(25, scorer=decode.RandomScorer()),
    }
    if is_plain:
        methods["max_kv_size", 25] = ring
    if is_plain and group >= 32:
        methods["kv_bits=4", quantized] = functools.partial(
            stock, kv_bits=4, kv_group_size=group, quantized_kv_start=0
        )
    return methods


def _ask(method: Method, needle: Needle, tokenizer: Any) -> tuple[bool, float]:
    """Ask the question. Return whether the answer came, and the peak in bytes."""
    mx.synchronize()
    mx.reset_peak_memory()
    before, reply = mx.get_active_memory(), []
    with contextlib.closing(
        method(needle.text, needle.question, max_tokens=_REPLY_TOKENS)
    ) as steps:
        for token, _ in steps:
            reply.append(token)
            if (is_found := needle.answer in tokenizer.decode(reply)) and len(reply) > 4:
                break
    return is_found, mx.get_peak_memory() - before


def _loss(method: Method, prompt: list[int], sequel: list[int]) -> float:
    """Return the mean loss of the tokens that really follow, in nats."""
    forced = iter([*sequel, 0])  # mlx-lm samples one ahead
    steps = method(
        prompt[:-_LATE_TOKENS],
        prompt[-_LATE_TOKENS:],
        max_tokens=len(sequel),
        sampler=lambda _: mx.array([next(forced)]),
    )
    return -statistics.mean(float(logprobs[token]) for token, logprobs in steps)
