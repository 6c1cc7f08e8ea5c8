"""Every use of a private name of mlx-lm's, and every replacement of a part of mlx-lm.

``PRIVATE_NAMES`` lists them. Each is checked before it is needed, so that another version of
mlx-lm gives an error that names what is missing. tests/models/test_compat.py pins what they do.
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

from mlx_cache.dependencies import mlx_lm_version
from mlx_cache.errors import UnsupportedError

mlx_lm_version()  # before the imports, which another version would break less clearly

import mlx.core as mx  # noqa: E402
from mlx_lm.generate import BatchGenerator  # noqa: E402
from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache, CacheList  # noqa: E402

PRIVATE_NAMES: dict[str, list[tuple[Any, str]]] = {
    "batches": [
        (BatchGenerator, "_prompt_batch"),
        (BatchRotatingKVCache, "_temporal_order"),
    ],
}
_ATTENTION = "scaled_dot_product_attention"
_attention_lock = threading.Lock()
_attention_users: Counter[Any] = Counter()  # by module: calls on several threads share one hook


@functools.cache
def _fields_set_by(function: Any) -> set[str]:
    return {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_ATTR"}


def require_names(purpose: str) -> None:
    missing = [
        f"{owner.__name__}.{name}"
        for owner, name in PRIVATE_NAMES[purpose]
        if not hasattr(owner, name)
        and not (inspect.isclass(owner) and name in _fields_set_by(owner.__init__))
    ]
    if missing:
        raise UnsupportedError(
            f"for {purpose}, mlx-cache needs {', '.join(missing)}, which mlx-lm "
            f"{mlx_lm_version()} does not have. Run: pip install mlx-lm==0.32.2"
        )


def prefill_batch(generator: Any) -> Any:
    """The sequences that a ``BatchGenerator`` is prefilling: ``uids`` and ``prompt_cache``."""
    return generator._prompt_batch


def unwind_rings(batch_cache: Sequence[Any]) -> None:
    """Put each window of a batch back in the order of time, before a prefill step.

    A step of one token leaves it as a ring. mlx-lm then masks the next wider step as if it
    were not, which hides the first token of a padded sequence.
    """
    for layer in batch_cache:
        if isinstance(layer, CacheList):
            unwind_rings(layer.caches)
        elif isinstance(layer, BatchRotatingKVCache):
            layer._temporal_order()


def make_room(batch_cache: Sequence[Any], num_tokens: int) -> None:
    """Grow a batch's rows, for that many more, to the size that a cold run's would have.

    mlx-lm adds 256 to the rows that it has merged, which can double those of short prompts.
    """
    for layer in batch_cache:
        if isinstance(layer, CacheList):
            make_room(layer.caches, num_tokens)
        elif type(layer) is BatchKVCache and layer.keys is not None:
            needed, held = layer.size() + num_tokens, layer.keys.shape[2]
            if needed > held:
                more = [(0, 0), (0, 0), (0, needed + -needed % layer.step - held), (0, 0)]
                layer.keys, layer.values = mx.pad(layer.keys, more), mx.pad(layer.values, more)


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
    """Replace how the module ``mlx_lm.evaluate`` prefills a question. It is handed in, and is not
    in ``PRIVATE_NAMES``, since it imports lm_eval. ``wrap`` takes and gives a function of the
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
    """For benchmarks: the number of tokens of each call of a model of this class."""
    widths, call = [], type(model).__call__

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
