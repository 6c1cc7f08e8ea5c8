"""Running an unmodified mlx-lm model with its full-attention layers held to a budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.decode import hooks, stock
from mlx_cache.decode.compressed_layer import CompressedLayer
from mlx_cache.decode.compressor import ImportanceCompressor, KVCompressor
from mlx_cache.decode.probe import Uncounted, failing_as
from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.layers import CacheType, CacheTypeRegistry
from mlx_cache.mlx_lm_compat import attention_modules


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
    model: Any, cache: list[Any], compressor: KVCompressor
) -> Iterator[tuple[Any, list[Any]]]:
    """Stand-ins for mlx-lm's ``model`` and ``prompt_cache``. They use ``cache`` up."""
    check_compressible(model, cache, compressor)
    if not compressor.enabled:
        yield model, cache
        return
    compressor.reset()
    yield _stand_ins(model, cache, lambda rows, offset: CompressedLayer(compressor, rows, offset))


def _stand_ins(
    model: Any, cache: list[Any], make_layer: Callable[[dict[str, mx.array], int], CompressedLayer]
) -> tuple[Callable[..., mx.array], list[Any]]:
    layers: list[CompressedLayer] = []
    modules = attention_modules(model)

    def take_over(layer: Any) -> Any:
        if not _is_full_attention(layer):
            return layer
        handler = stock.handler_of(layer)
        layers.append(make_layer(handler.capture(layer).arrays, handler.num_tokens(layer) or 0))
        stock.clear(layer)
        return layers[-1]

    def step(tokens: mx.array, cache: list[Any]) -> mx.array:
        # Hooked for one call at a time, so that a suspended generator leaves nothing patched.
        with hooks.observing(modules):
            logits: mx.array = model(tokens, cache=cache)
        for layer in layers:
            layer.finish_step(tokens.shape[1])
        return logits

    return step, stock.map_leaves(take_over, cache)


def _is_full_attention(layer: Any) -> bool:
    return CacheTypeRegistry.detect_cache_type(layer) is CacheType.KVCACHE


def _rehearse(model: Any) -> None:
    """Build the graphs of a prefill that drops rows, a further one and a decode step."""
    tight = ImportanceCompressor(budget=3, keep_first=1, keep_recent=1)
    step, cache = _stand_ins(
        model, make_prompt_cache(model), lambda rows, offset: _WaryLayer(tight, rows, offset)
    )
    for num_tokens in (5, 2, 1):
        step(mx.zeros((1, num_tokens), mx.int32), cache)


class _WaryLayer(CompressedLayer):
    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._unobserved, values = map(Uncounted, super().update_and_fetch(keys, values))
        return self._unobserved, values
