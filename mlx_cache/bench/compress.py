"""How many facts a model still finds in a prompt under KV compression.

Every method prefills in four steps and decodes greedily, as a request does. A fact counts as found
if the reply's first tokens contain it.
"""

import argparse
import contextlib
import functools
import math
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_cache import CacheEngine, decode
from mlx_cache.bench.needles import Needle, needles
from mlx_cache.bench.report import Cell, Progress, Table
from mlx_cache.bench.subject import add_model_arguments, at_least, positive
from mlx_cache.decode.compression import check_compressible
from mlx_cache.models.loading.models import load_model

_NUM_STEPS = 4
_REPLY_TOKENS = 24

# From a text, a question and mlx-lm's options to the reply's tokens, each with its logprobs.
Method = Callable[..., Generator[tuple[int, Any], None, None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, with_tiny=False)
    add = parser.add_argument
    add("--prompt-tokens", type=at_least(210), default=480, help="length of each prompt")
    add("--passkeys", type=positive, default=30, help="number of facts to find")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    model, tokenizer = load_model(args.model, args.dtype)
    if not tokenizer.has_chat_template:
        tokenizer.apply_chat_template = lambda chat, **_: chat[0]["content"] + "\n"
    methods = _methods(model, args.prompt_tokens)
    found = dict.fromkeys(methods, 0)
    for index, needle in enumerate(needles(tokenizer, args.passkeys, args.prompt_tokens)):
        progress(f"fact {index + 1} of {args.passkeys}")
        for key, method in methods.items():
            found[key] += _finds(method, needle, tokenizer)
    rows: list[dict[str, Cell]] = [
        {"method": name, "bytes %": percent, "found": count}
        for (name, percent), count in found.items()
    ]
    note = (
        f"{args.passkeys} prompts of {args.prompt_tokens} tokens. Asked later: the text was "
        "compressed before its question was known."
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

    def compressed(percent: int) -> Method:
        compressor = decode.ImportanceCompressor(length * percent // 100)
        return lambda text, question, **options: engine.generate_step(
            text + question, compressor=compressor, **stepped, **options
        )

    def asked_later(text: list[int], question: list[int], **options: Any) -> Any:
        compressor = decode.ImportanceCompressor(length // 2, scorer=decode.OutlierScorer())
        cache = decode.compress_prompt(model, text, compressor, **stepped)
        return stock([], question, prompt_cache=cache, **options)

    # mlx-lm's own two ways need a plain transformer, and kv_bits heads made of whole groups.
    cache = make_prompt_cache(model)
    bits = 8 * model(mx.array([[0]]), cache=cache).itemsize
    is_plain = all(type(layer) is KVCache for layer in cache)
    group = math.gcd(64, *(rows.shape[3] for rows in cache[0].state[:2])) if is_plain else 64
    quantized = round(100 * (4 + 2 * bits / group) / bits)  # a group has a scale and a bias too
    methods: dict[tuple[str, int], Method] = {
        ("full cache", 100): stock,
        **{("compressed", percent): compressed(percent) for percent in (25, quantized, 10)},
        ("asked later", 50): asked_later,
    }
    if is_plain:
        methods["max_kv_size", 25] = ring
    if is_plain and group >= 32:
        methods["kv_bits=4", quantized] = functools.partial(
            stock, kv_bits=4, kv_group_size=group, quantized_kv_start=0
        )
    return methods


def _finds(method: Method, needle: Needle, tokenizer: Any) -> bool:
    """Ask the question, and tell whether the answer came."""
    reply, steps = [], method(needle.text, needle.question, max_tokens=_REPLY_TOKENS)
    with contextlib.closing(steps):
        for token, _ in steps:
            reply.append(token)
            if needle.answer in tokenizer.decode(reply):
                return True
    return False
