"""Products with a cache's rows, of which a part can be computed without the whole.

Latent attention expands its rows into keys and values for every head, and multiplies its queries
with them to make a mask, all before it calls the attention function. Each of these is an ordinary
lazy array here, which also remembers how it was made. Whatever else a model does with one gives a
plain array, so it costs memory and cannot change the result.
"""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_cache.models.batching.shared_modules import IN_PLACE_METHODS

ALL = slice(None)
# Computes the part for some heads and rows, and nothing of it before the array, if one is given.
_Part = Callable[[slice, slice, mx.array | None], mx.array]


class FollowedRows(mx.array):
    """A cache's rows, of shape (1, heads, tokens, width)."""

    def __init__(self, rows: mx.array, on_scores: Callable[[], None]) -> None:
        super().__init__(rows)
        self._on_scores = on_scores

    def swapaxes(self, first: int, second: int) -> "FollowedRows":  # type: ignore[override]
        return FollowedRows(mx.swapaxes(self, first, second), self._on_scores)

    def __matmul__(self, weight: mx.array) -> mx.array:
        return _product(mx.matmul, self, weight)

    def __rmatmul__(self, queries: mx.array) -> mx.array:
        self._on_scores()
        return _product(mx.matmul, queries, self)


class _Product(mx.array):
    def __init__(self, whole: mx.array, part: _Part) -> None:
        super().__init__(whole)
        self.part: _Part | None = part


def _write(name: str, product: _Product, *args: Any) -> Any:
    product.part = None
    return getattr(mx.array, name)(product, *args)


for _name in IN_PLACE_METHODS:
    setattr(_Product, _name, functools.partialmethod(functools.partial(_write, _name)))


def is_product(value: Any) -> bool:
    return type(value) is _Product and value.part is not None


def part_of(value: Any, heads: slice, rows: slice, last: mx.array | None) -> Any:
    """Return those heads and rows of a value that broadcasts to (1, heads, rows, columns)."""
    if is_product(value):
        return value.part(heads, rows, last)
    if not isinstance(value, mx.array) or value.ndim < 2:
        return value
    wanted = zip(value.shape[-2:-4:-1], (rows, heads), strict=False)
    return value[..., *reversed([own if size > 1 else ALL for size, own in wanted]), :]


def after(earlier: mx.array | None, array: mx.array) -> mx.array:
    """Return the array, which MLX will not use until it has computed the earlier one."""
    return array if earlier is None else mx.depends(array, earlier)


def _product(multiply: Callable[..., mx.array], left: mx.array, *right: Any) -> mx.array:
    """``right`` is a matrix for each head, or the parts of a quantized one."""
    left, *factors = map(copy.copy, (left, *right))  # handles that later writes leave alone

    def part(heads: slice, rows: slice, last: mx.array | None) -> mx.array:
        own = (part_of(each, heads, ALL, None) for each in factors)
        return multiply(after(last, part_of(left, heads, rows, None)), *own)

    return _Product(multiply(left, *factors), part)


def _quantized_matmul(
    rows: mx.array, weight: mx.array, scales: mx.array, biases: Any = None, **how: Any
) -> mx.array:
    multiply: Callable[..., mx.array] = functools.partial(mx.quantized_matmul, **how)
    if type(rows) is FollowedRows:
        return _product(multiply, rows, weight, scales, biases)
    return multiply(rows, weight, scales, biases)


def _where(condition: Any, scores: Any, other: Any, **keywords: Any) -> mx.array:
    whole = mx.where(condition, scores, other, **keywords)
    if not is_product(scores):
        return whole
    scores_part, condition, other = scores.part, copy.copy(condition), copy.copy(other)

    def part(*where: Any) -> mx.array:
        return mx.where(part_of(condition, *where), scores_part(*where), part_of(other, *where))

    return _Product(whole, part)


# Stands for ``mlx.core`` in the model's code.
FOLLOWING_MX = SimpleNamespace(
    **vars(mx) | {"where": _where, "quantized_matmul": _quantized_matmul}
)
