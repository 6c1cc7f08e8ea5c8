"""Generating without the cache, when it cannot work with the installed mlx-lm or mlx-vlm.

A cache must never be why a program stops. This module needs neither library to be imported.
"""

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Generator
from typing import Any

from mlx_cache.dependencies import mlx_lm_version
from mlx_cache.errors import UnsupportedError, first_line
from mlx_cache.reuse.report import Reuse
from mlx_cache.tokens import as_tokens

_OUR_KEYWORDS = ("salt", "store", "drafts", "compiled", "compressor", "engine")


@functools.cache
def why_unavailable(module: str) -> str | None:
    """Import one of our modules that needs MLX. Returns the cause if that fails."""
    try:
        mlx_lm_version()
        importlib.import_module(module)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # a release within the supported range has moved something
        return f"the installed libraries are not as mlx-cache expects them: {first_line(error)}"
    return None


@functools.cache
def warn_once(why: str) -> None:
    warnings.warn(f"mlx-cache: generating without the cache: {why}", stacklevel=2)


def without_ours(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in _OUR_KEYWORDS}


def mlx_lm_function(name: str, why: str) -> Callable[..., Any]:
    """Wrap mlx-lm's function of that name so that it takes and returns what ours does."""
    try:
        stock = getattr(importlib.import_module("mlx_lm.generate"), name)
    except (ImportError, AttributeError) as error:  # there is nothing to pass the calls to
        raise UnsupportedError(why) from error

    @functools.wraps(stock)
    def function(*args: Any, **keywords: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **without_ours(keywords))
        given = call.arguments
        if name == "generate_step":
            import mlx.core as mx

            given["prompt"] = mx.array(given["prompt"])
        elif name == "batch_generate":
            given["prompts"] = [as_tokens(p, given["tokenizer"]).tolist() for p in given["prompts"]]
        result = call_stock(stock, why, call.args, call.kwargs)
        if name == "batch_generate":
            result.reuse = [Reuse.bypassed(len(prompt), why) for prompt in given["prompts"]]
        return result

    return function


def call_stock(
    stock: Callable[..., Any], why: str, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Call the library's own function, and give each response a ``reuse`` that says why."""
    warn_once(why)
    result = stock(*args, **without_ours(keywords))
    return _each_stamped(result, why) if isinstance(result, Generator) else _stamped(result, why)


def _each_stamped(responses: Generator[Any, None, None], why: str) -> Generator[Any, None, None]:
    with contextlib.closing(responses):
        for response in responses:
            yield _stamped(response, why)


def _stamped(response: Any, why: str) -> Any:
    if hasattr(response, "prompt_tokens"):
        response.reuse = Reuse.bypassed(response.prompt_tokens, why)
    return response
