"""Handing the compiled step to stock mlx-lm."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from mlx_cache.decode.runtime import CachedDecodeRuntime
from mlx_cache.decode.traces import graph_or_reason


def why_not_compiled(
    model: Any, cache: Sequence[Any], fingerprint: str | None = None
) -> str | None:
    """Say why this model cannot take the compiled step with such a cache. The cache is not
    changed."""
    graph = graph_or_reason(model, cache, fingerprint)
    return graph if isinstance(graph, str) else None


class CompiledStep:
    """Stands in for the model in mlx-lm's loop."""

    def __init__(self, runtime: CachedDecodeRuntime) -> None:
        self.runtime = runtime

    def __call__(self, tokens: mx.array, cache: Any) -> mx.array:
        return self.runtime.step(tokens)


@contextmanager
def compiled_decoding(
    model: Any, cache: list[Any], fingerprint: str | None = None
) -> Iterator[tuple[CompiledStep, list[Any]]]:
    """Give stand-ins for mlx-lm's ``model`` and ``prompt_cache`` that take the compiled step.

    ``cache`` means nothing inside the context; afterwards it holds every token that was fed.
    """
    runtime = CachedDecodeRuntime(model, cache, fingerprint=fingerprint)
    runtime.prepare_for_prefill(runtime.position + 1)
    try:
        yield CompiledStep(runtime), cache
    finally:
        runtime.export_state()
