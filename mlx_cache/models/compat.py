"""Every use of a private name of mlx-lm's, and every replacement of a part of mlx-lm.

A private name is checked before it is needed, so that another version of mlx-lm gives an error
that names what is missing.
"""

import contextlib
import dis
import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx

from mlx_cache.dependencies import mlx_lm_version
from mlx_cache.errors import UnsupportedError

_ATTENTION = "scaled_dot_product_attention"
_attention_lock = threading.Lock()
_attention_users: Counter[Any] = Counter()  # by module: calls on several threads share one hook


@functools.cache
def _fields_set_by(function: Any) -> set[str]:
    return {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_ATTR"}


def attention_modules(model: Any) -> list[Any]:
    """The Python modules through which this model can reach mlx-lm's attention function."""
    names = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    return [sys.modules[name] for name in names if hasattr(sys.modules.get(name), _ATTENTION)]


@contextlib.contextmanager
def wrapping_attention(modules: Sequence[Any], wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the attention function in those modules. The wrapper must set ``__wrapped__``."""
    with _attention_lock:
        for module in modules:
            if not _attention_users[module]:
                setattr(module, _ATTENTION, wrap(getattr(module, _ATTENTION)))
            _attention_users[module] += 1
    try:
        yield
    finally:
        with _attention_lock:
            for module in modules:
                _attention_users[module] -= 1
                if not _attention_users[module]:
                    setattr(module, _ATTENTION, getattr(module, _ATTENTION).__wrapped__)


@contextlib.contextmanager
def wrapping_evaluation(evaluate: Any, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace how the module ``mlx_lm.evaluate`` prefills a question. It is handed in, since it
    imports lm_eval. ``wrap`` takes and gives a function of the
    model, the tokenizer, the tokens and the step, which gives log-probabilities and a cache."""
    owner: Any = getattr(evaluate, "MLXLM", None)
    method = getattr(owner, "_process_prompt", None)
    parameters: Any = inspect.signature(method).parameters if method else {}
    is_known = list(parameters) == ["self", "prompt", "step_size"]
    if not method or not is_known or not {"_model", "tokenizer"} <= _fields_set_by(owner.__init__):
        raise UnsupportedError(
            "for mlx_lm.evaluate, mlx-cache needs MLXLM._process_prompt(prompt, step_size) and "
            f"MLXLM._model, which mlx-lm {mlx_lm_version()} does not have. "
            "Run: pip install mlx-lm==0.32.2"
        )

    @functools.wraps(method)
    def process(self: Any, prompt: Any, step_size: int = parameters["step_size"].default) -> Any:
        def stock(model: Any, tokenizer: Any, tokens: Any, step_tokens: int) -> Any:
            return method(self, tokens, step_tokens)

        return wrap(stock)(self._model, self.tokenizer, prompt, step_size)

    with replaced(owner, "_process_prompt", process):
        yield


@contextlib.contextmanager
def counting_passes(model: Any) -> Iterator[list[int]]:
    """List the number of tokens of each call of a model of this class. A wrapper from outside the
    package would change the model's identity."""
    widths, call = [], type(model).__call__

    @functools.wraps(call)
    def counted(self: Any, tokens: mx.array, *args: Any, **kwargs: Any) -> Any:
        widths.append(tokens.shape[1])
        return call(self, tokens, *args, **kwargs)

    with replaced(type(model), "__call__", counted):
        yield widths


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
