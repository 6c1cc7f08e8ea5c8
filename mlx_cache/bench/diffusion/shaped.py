"""Sampling on small models with the proportions of LLaDA-8B and LLaDA2-mini, and random weights."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models import llama

from mlx_cache.bench.diffusion.comparing import Sample, compare_samplers
from mlx_cache.bench.report import Progress, Table
from mlx_cache.diffusion import FeatureCache, generate
from mlx_cache.diffusion.llama import LlamaAdapter

PROMPT_TOKENS, RESPONSE_TOKENS, BLOCK_LENGTH = 512, 128, 32
VOCAB_SIZE, MASK, END = 2048, 2047, 2046
WIDTH, NUM_LAYERS = 256, 8
REPEATS = 3


def measure_llada(progress: Progress) -> Table:
    args = llama.ModelArgs(
        model_type="llama",
        hidden_size=WIDTH,
        num_hidden_layers=NUM_LAYERS,
        intermediate_size=3 * WIDTH,
        num_attention_heads=max(1, WIDTH // 128),
        rms_norm_eps=1e-5,
        vocab_size=VOCAB_SIZE,
        rope_theta=500_000.0,
        tie_word_embeddings=False,
    )
    network = _randomized(llama.Model(args))
    rows_seen = _count_rows(network)
    model = LlamaAdapter(network, MASK)
    methods = {
        "no cache": partial(_sample, model),
        "feature cache": partial(_sample, model, cache=FeatureCache()),
        "gen_interval=1": partial(_sample, model, cache=FeatureCache(gen_interval=1)),
        "no cache, 8 tokens a step": partial(_sample, model, tokens_per_step=8),
    }
    generate(model, [[0]], max_tokens=4, cache=FeatureCache())  # warm up
    return _compare("Feature cache: a LLaDA-shaped model", methods, rows_seen, 1, progress)


def measure_blocks(progress: Progress) -> Table:
    title = "Finished blocks: a LLaDA2-shaped model"
    if find_spec("mlx_vlm") is None:
        return Table(title, note="Skipped: mlx-vlm is not installed. Run: pip install '.[vlm]'")
    from mlx_vlm.models import llada2_moe

    config = llada2_moe.ModelConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 5 // 2,
        moe_intermediate_size=WIDTH // 4,
        num_hidden_layers=NUM_LAYERS // 2,
        num_attention_heads=4,
        num_key_value_heads=1,
        num_experts=16,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        mask_token_id=MASK,
        pad_token_id=END,
    )
    model = _randomized(llada2_moe.Model(config)).language_model
    rows_seen = _count_rows(model)
    # mlx-vlm's sampler may commit a mask, and cuts the response at an end token.
    model.lm_head.bias = mx.where(mx.arange(VOCAB_SIZE) >= END, -1e4, 0.0)

    def theirs(num_tokens: int = RESPONSE_TOKENS) -> Any:
        options = {"block_length": BLOCK_LENGTH, "steps": BLOCK_LENGTH, "threshold": 1.0}
        return model.generate(_prompt(), gen_length=num_tokens, **options)[0].tolist()

    methods: dict[str, Callable[[], list[int]]] = {
        "mlx-vlm's sampler": theirs,
        "no cache": partial(_sample, model),
        "feature cache": partial(_sample, model, cache=FeatureCache()),
    }
    theirs(2)  # warm up
    generate(model, _prompt(), max_tokens=4, cache=FeatureCache())
    return _compare(title, methods, rows_seen, REPEATS, progress)


def _randomized(model: Any) -> Any:
    """Draw weights that keep activations at unit scale, so that the context matters."""
    mx.random.seed(0)

    def draw(weight: mx.array) -> mx.array:
        if weight.ndim == 1:
            return weight
        return mx.random.normal(weight.shape, scale=weight.shape[-1] ** -0.5)

    model.update(tree_map(draw, model.parameters()))
    mx.eval(model.parameters())
    return model


def _prompt() -> mx.array:
    return mx.random.randint(0, END, (1, PROMPT_TOKENS), key=mx.random.key(0))


def _sample(model: Any, **options: Any) -> list[int]:
    sizes: dict[str, Any] = {"max_tokens": RESPONSE_TOKENS, "block_length": BLOCK_LENGTH}
    return generate(model, _prompt(), **sizes, **options)[0]


def _count_rows(model: Any) -> list[int]:
    """Return a list that gains the number of rows whenever one of the model's MLPs is called."""
    rows_seen: list[int] = []

    def counted(mlp: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        rows_seen.append(x.shape[1])
        return mlp(x)

    for layer in model.layers:
        layer.mlp = partial(counted, layer.mlp)
    return rows_seen


def _compare(
    title: str,
    methods: Mapping[str, Callable[[], list[int]]],
    rows_seen: list[int],
    repeats: int,
    progress: Progress,
) -> Table:
    def counted(method: Callable[[], list[int]], _repeat: int) -> Sample:
        rows_seen.clear()
        return Sample(method(), sum(rows_seen))

    samplers = {name: partial(counted, method) for name, method in methods.items()}
    rows, tokens = compare_samplers(samplers, range(repeats), progress)
    note = (
        f"Random weights, {PROMPT_TOKENS} prompt tokens and {RESPONSE_TOKENS} generated, in "
        f"blocks of {BLOCK_LENGTH}. Rows, tokens and speedup are relative to the first line, whose "
        f"response has {len(set(tokens[0]))} different tokens."
    )
    return Table(title, rows, note)
