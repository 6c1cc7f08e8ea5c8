"""Running an unmodified mlx-lm model with its full-attention layers held to a budget."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.decode import stock
from mlx_cache.decode.compressed_layer import CompressedLayer, observed
from mlx_cache.decode.compressor import ImportanceCompressor, KVCompressor
from mlx_cache.decode.probe import Uncounted, failing_as
from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.layers import CacheType, CacheTypeRegistry
from mlx_cache.models.compat import attention_modules, wrapping_attention


def check_compressible(model: Any, cache: Sequence[Any], compressor: object) -> None:
    """Raise the cause if ``compressing`` cannot work. Nothing is evaluated or changed."""
    if not isinstance(compressor, KVCompressor):
        raise InputError(
            "compressor must be a KVCompressor, such as ImportanceCompressor(budget=1024), "
            f"not {compressor!r}"
        )
    if not compressor.enabled:
        return
    try:
        if not any(map(_is_full_attention, stock.leaves(cache))):
            classes = sorted({type(layer).__name__ for layer in stock.leaves(cache)})
            raise UnsupportedError(f"it has no full-attention layer, only {', '.join(classes)}")
        with failing_as("it fails once rows have been dropped"):
            _rehearse(model)
    except UnsupportedError as error:
        raise UnsupportedError(f"this model's cache cannot be compressed: {error}") from error


@contextmanager
def compressing(
    model: Any, cache: list[Any], compressor: KVCompressor, prompt: mx.array | None = None
) -> Iterator[tuple[Any, list[Any]]]:
    """Give compressing stand-ins for ``model`` and ``prompt_cache``. They use ``cache`` up.

    ``prompt`` is what will be fed before the reply, if that is known. Its end guides every step.
    """
    check_compressible(model, cache, compressor)
    if not compressor.enabled:
        yield model, cache
        return
    compressor.reset()
    yield _CompressingModel(model, compressor, prompt), _take_over(cache, compressor)


class _CompressingModel:
    """Runs the model, and then cuts the cache's layers down to the budget."""

    def __init__(self, model: Any, compressor: KVCompressor, prompt: mx.array | None) -> None:
        self._model, self._modules, self._compressor = model, attention_modules(model), compressor
        is_guided = prompt is not None and compressor.reads_queries
        self._unfed = prompt if is_guided else None

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        logits, num_tokens = self._run(tokens, cache), tokens.shape[1]
        if self._unfed is not None:
            self._unfed = self._unfed[num_tokens:] if len(self._unfed) > num_tokens else None
        layers = ahead = _compressed_layers(cache)
        is_over = any(self._compressor.should_compress(layer.num_rows) for layer in layers)
        if is_over and self._unfed is not None:
            ahead = self._run_ahead(self._unfed[-self._compressor.num_queries :], cache)
        for layer, judge in zip(layers, ahead, strict=True):
            layer.finish_step(num_tokens, judge)
        return logits

    def _run(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        # Hooked for one call at a time, so that a suspended generator leaves nothing patched.
        with wrapping_attention(self._modules, observed):
            logits: mx.array = self._model(tokens, cache=cache)
        return logits

    def _run_ahead(self, ending: mx.array, cache: list[Any]) -> list[CompressedLayer]:
        """Return the layers of a copy of the cache that has gone on with the prompt's end (after
        FINCH). MLX copies an array only when it is written to."""
        scratch = copy.deepcopy(cache, {id(self._compressor): self._compressor})
        self._run(ending[None], scratch)
        return _compressed_layers(scratch)


def _compressed_layers(cache: list[Any]) -> list[CompressedLayer]:
    return [layer for layer in stock.leaves(cache) if isinstance(layer, CompressedLayer)]


def _take_over(
    cache: list[Any], compressor: KVCompressor, kind: type[CompressedLayer] = CompressedLayer
) -> list[Any]:
    def replace(layer: Any) -> Any:
        if not _is_full_attention(layer):
            return layer
        handler = stock.handler_of(layer)
        compressed = kind(compressor, handler.capture(layer).arrays, handler.num_tokens(layer) or 0)
        stock.clear(layer)
        return compressed

    return stock.map_leaves(replace, cache)


def _is_full_attention(layer: Any) -> bool:
    return CacheTypeRegistry.detect_cache_type(layer) is CacheType.KVCACHE


def _rehearse(model: Any) -> None:
    """Build the graphs of a prefill that drops rows, a further one and a decode step."""
    tight = ImportanceCompressor(budget=3, keep_first=1, keep_recent=1)
    step = _CompressingModel(model, tight, None)
    cache = _take_over(make_prompt_cache(model), tight, _WaryLayer)
    for num_tokens in (5, 2, 1):
        step(mx.zeros((1, num_tokens), mx.int32), cache)


class _WaryLayer(CompressedLayer):
    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._unobserved, values = map(Uncounted, super().update_and_fetch(keys, values))
        return self._unobserved, values
