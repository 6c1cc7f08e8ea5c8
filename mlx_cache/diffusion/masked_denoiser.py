"""A masked-diffusion model bound to one request: responses in, logits out, step after step."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.diffusion.adapter import ModelAdapter
from mlx_cache.diffusion.branch import Branch
from mlx_cache.diffusion.canvas import Canvas, Window
from mlx_cache.diffusion.feature_cache import FeatureCache
from mlx_cache.diffusion.llada2 import LLaDA2Adapter
from mlx_cache.errors import InputError, UnsupportedError

Batch = mx.array | Sequence[Sequence[int]]  # one row of token ids a sequence

_ADAPTERS: dict[str, Callable[[Any], ModelAdapter]] = {"llada2_moe": LLaDA2Adapter}


def adapt(model: Any) -> ModelAdapter:
    if isinstance(model, ModelAdapter):
        return model
    model_type = getattr(model, "model_type", type(model).__name__)
    if model_type not in _ADAPTERS:
        raise UnsupportedError(
            f"there is no diffusion adapter for {model_type!r}, only for {', '.join(_ADAPTERS)}. "
            "Load LLaDA or Dream with mlx_cache.diffusion.load, or pass an object that "
            "implements mlx_cache.diffusion.ModelAdapter in the model's place"
        )
    return _ADAPTERS[model_type](model)


def token_rows(name: str, batch: Any, vocab_size: int) -> list[list[int]]:
    """Copy a batch to lists, and check its ids: MLX would read garbage for a stray one."""
    try:
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in batch]
        rows = [[checks.whole(f"a token in {name}", token, 0) for token in row] for row in rows]
    except TypeError:
        rows = []
    if not rows:
        raise InputError(f"{name} must be a batch of token ids, such as [[1, 2, 3]]")
    if (largest := max(max(row, default=0) for row in rows)) >= vocab_size:
        raise InputError(f"token {largest} in {name} is outside the vocabulary of {vocab_size}")
    return rows


class MaskedDenoiser:
    """The forward pass of ``generate``, for a sampler of your own. Each call is the next step.

    It owns the request's features, so drop it to free them. ``prompts`` may differ in length.
    With ``cfg_scale``, logits gain that many times their difference from those of a masked prompt.
    """

    def __init__(
        self,
        model: Any,
        prompts: Batch,
        *,
        cache: FeatureCache | None = None,
        cfg_scale: float = 0.0,
        block_length: int = 32,
    ) -> None:
        if not isinstance(cache, FeatureCache | None):
            raise InputError(f"cache must be a FeatureCache or None, not {type(cache).__name__}")
        self._model = adapt(model)
        self._cfg_scale = checks.non_negative("cfg_scale", cfg_scale)
        self._block_length = checks.whole("block_length", block_length)
        rows = token_rows("prompts", prompts, self._model.vocab_size)
        width = max(map(len, rows))
        self._padding = [width - len(row) for row in rows]
        self._padded = [[0] * (width - len(row)) + row for row in rows]
        self._prompt = mx.array(self._padded, mx.int32)
        shifts = getattr(self._model, "shifts_logits", False)
        if shifts and not all(rows):
            raise InputError("this model predicts from the token before, so no prompt may be empty")
        self._origin = width - 1 if shifts else width  # the column that predicts the first row
        self._cache = cache if cache is not None and cache.enabled else None
        if cache is not None:
            cache.reset()
        self._step = 0

    def __call__(self, response: Batch, rows: mx.array | None = None) -> mx.array:
        """Return logits ``(B, G, vocabulary)`` for a response ``(B, G)``, or ``rows (B, N)``.

        Given ``rows``, a block-causal model runs only their blocks, and keeps those before them.
        If a token in one of those has changed, it starts again from the first.
        """
        responses = self._checked(response, rows)
        tokens = mx.array(responses, mx.int32)
        if self._step == 0:
            self._start(tokens.shape[1])
        step, cache, window = self._step, self._cache, self._window
        self._step += 1
        wanted: Any = rows.astype(mx.int32) + self._origin if rows is not None else None
        num_kept = window.move(
            [prompt + row for prompt, row in zip(self._padded, responses, strict=True)],
            wanted.tolist() if rows is not None and rows.size else None,
        )
        first = max(window.start, self._origin)  # the column of a branch's first output
        if num_kept is not None:
            for branch in (self._conditional, self._unconditional):
                branch.move(window.start, window.end, num_kept, window.end - first)
        if cache is not None:
            num_layers = len(self._model.layers) * (2 if self._cfg_scale else 1)
            num_columns = window.end - (window.start if num_kept is None else num_kept)
            cache.rows_total += num_layers * len(responses) * num_columns

        def head(hidden: mx.array) -> mx.array:
            if rows is None:
                return self._model.head(hidden[:, : self._num_response])
            return self._model.head(hidden[mx.arange(len(responses))[:, None], wanted - first])

        hidden = self._conditional(tokens, step)
        logits = head(hidden)
        if not self._cfg_scale:
            return logits
        # The difference is kept as hidden states: logits would be some 50 times the size.
        if num_kept is not None or cache is None or cache.refresh_cfg(step):
            self._guide = hidden, self._unconditional(tokens, step)
            return logits + self._cfg_scale * (logits - head(self._guide[1]))
        return logits + self._cfg_scale * (head(self._guide[0]) - head(self._guide[1]))

    def _start(self, num_response: int) -> None:
        model, prompt = self._model, self._prompt
        positions = mx.arange(prompt.shape[1] + num_response) - mx.array(self._padding)[:, None]
        canvas = Canvas(
            positions=mx.maximum(positions, 0),
            real=positions >= 0 if any(self._padding) else None,
            causal_block=self._block_length if model.block_causal else None,
        )
        self._window = Window(self._padding, positions.shape[1], canvas.causal_block)
        masked_prompt = mx.full(prompt.shape, model.mask_id, mx.int32)
        self._conditional = Branch(model, prompt, canvas, self._cache)
        self._unconditional = Branch(model, masked_prompt, canvas, self._cache)
        self._num_response = num_response

    def _checked(self, response: Batch, rows: mx.array | None) -> list[list[int]]:
        tokens = token_rows("response", response, self._model.vocab_size)
        lengths = sorted(set(map(len, tokens)))
        if len(tokens) != len(self._padding):
            raise InputError(f"there are {len(self._padding)} prompts but {len(tokens)} responses")
        if len(lengths) > 1 or lengths == [0]:
            raise InputError(f"the responses must share one length of 1 or more, not {lengths}")
        if self._step and lengths != [self._num_response]:
            raise InputError(
                f"the response changed shape mid-run, from {self._num_response} tokens "
                f"to {lengths[0]} at step {self._step}"
            )
        if rows is not None and not (
            isinstance(rows, mx.array) and mx.issubdtype(rows.dtype, mx.integer)
        ):
            raise InputError(f"rows must be an array of integers, not {rows!r}")
        if rows is not None and not (
            rows.shape[:-1] == (len(tokens),) and mx.all((rows >= 0) & (rows < lengths[0]))
        ):
            raise InputError(f"rows must have shape ({len(tokens)}, N) and lie in the response")
        return tokens
