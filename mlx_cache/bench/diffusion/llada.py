"""The feature cache on a small model with the proportions of LLaDA-8B, and random weights."""

import time
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models import llama

from mlx_cache.bench.report import Progress, Table
from mlx_cache.diffusion import FeatureCache, generate
from mlx_cache.diffusion.llama import LlamaAdapter

PROMPT_TOKENS, RESPONSE_TOKENS = 512, 128
WIDTH, NUM_LAYERS = 256, 8
_VOCAB_SIZE, _MASK = 2048, 2047


def measure(progress: Progress) -> Table:
    model, cache = LlamaAdapter(_network(), _MASK), FeatureCache()
    prompt = mx.random.randint(0, _MASK - 1, (1, PROMPT_TOKENS), key=mx.random.key(0))
    methods: dict[str, dict[str, Any]] = {
        "no cache": {},
        "feature cache": {"cache": cache},
        "no cache, 8 tokens a step": {"tokens_per_step": 8},
    }
    generate(model, [[0]], max_tokens=4, cache=FeatureCache())  # warm up
    runs = {}
    for name, options in methods.items():
        progress(name)
        started = time.perf_counter()
        [response] = generate(model, prompt, max_tokens=RESPONSE_TOKENS, **options)
        runs[name] = response, time.perf_counter() - started
    expected, plain_s = runs["no cache"]
    table = Table(
        "Feature cache: a LLaDA-shaped model",
        note=f"Random weights, {PROMPT_TOKENS} prompt tokens and {RESPONSE_TOKENS} generated. The "
        f"feature cache recomputed {cache.rows_computed / cache.rows_total:.1%} of the rows.",
    )
    for name, (response, seconds) in runs.items():
        unchanged = 100 * sum(map(int.__eq__, response, expected)) / RESPONSE_TOKENS
        table.rows.append({"method": name, "unchanged %": unchanged, "speedup": plain_s / seconds})
    return table


def _network() -> Any:
    """Draw weights that keep activations at unit scale, so that the context matters."""
    args = llama.ModelArgs(
        model_type="llama",
        hidden_size=WIDTH,
        num_hidden_layers=NUM_LAYERS,
        intermediate_size=3 * WIDTH,
        num_attention_heads=max(1, WIDTH // 128),
        rms_norm_eps=1e-5,
        vocab_size=_VOCAB_SIZE,
        rope_theta=500_000.0,
        tie_word_embeddings=False,
    )
    network = llama.Model(args)
    mx.random.seed(0)

    def draw(weight: mx.array) -> mx.array:
        if weight.ndim == 1:
            return weight
        return mx.random.normal(weight.shape, scale=weight.shape[-1] ** -0.5)

    network.update(tree_map(draw, network.parameters()))
    mx.eval(network.parameters())
    return network
