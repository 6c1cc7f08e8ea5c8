"""The ``ModelRunner`` for mlx-vlm's models."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlx_cache.engine.plan import Boundaries
from mlx_cache.inputs.tokens import Tokens
from mlx_cache.layers import LayerState, state
from mlx_cache.runners import vlm_compat
from mlx_cache.runners.mlx_options import Options
from mlx_cache.runners.mlx_runner import MLXRunner, as_array, feed
from mlx_cache.runners.vlm_families import Inputs
from mlx_cache.runners.vlm_model import TrackedVLM
from mlx_cache.runners.vlm_options import ONE_PASS
from mlx_cache.runners.vlm_prompt import Embedded, VisionPrompt


class VLMRunner(MLXRunner):
    """Unlike other runners it serves one prompt, whose pictures it embeds at its first pass."""

    def __init__(
        self, tracked: TrackedVLM, options: Options, tokenizer: Any, prompt: VisionPrompt
    ) -> None:
        if prompt.is_bidirectional:  # as in mlx-vlm, so that no pass ends inside a picture
            options = replace(options, prefill_step_size=ONE_PASS)
        super().__init__(tracked, options, tokenizer)
        self.prompt, self._model = prompt, self.target.model.vlm
        self._embedded: Embedded | None = None
        if self.vocab_size:  # an image token need not have an embedding
            self.vocab_size = max(self.vocab_size, prompt.family.image_token + 1)
        if prompt.is_bidirectional:
            prompt.family.adapt(self._model.language_model)

    def refusal(self, num_tokens: int) -> str | None:
        if self.options.kv_bits is not None and (
            self.options.prefill_step_size == ONE_PASS
            or self.target.layout.config.has_rotating_layers()
        ):
            return "kv_bits is not cached with sliding windows, or with a prefill in one pass"
        return super().refusal(num_tokens)

    def boundaries(self, prompt: Tokens) -> Boundaries:
        """Other questions will part after the last picture, and other pictures before one."""
        found, spans = super().boundaries(prompt), self.prompt.spans
        if spans:
            found.system_ends.update({spans[0].start, spans[-1].start, spans[-1].end} - {0})
        return found

    def feed(
        self, cache: state.Cache, tokens: Tokens, embeddings: Any = None, cuts: Sequence[int] = ()
    ) -> Mapping[int, LayerState]:
        wanted = [(cut, 0) for cut in cuts]
        model, states = self.in_segments(cache, wanted) if cuts else (self.target.model, {})
        feed(functools.partial(model, **self._inputs(cache, len(tokens))), cache, tokens)
        return {cut: state for (cut, _), state in states.items()}

    def run_last_token(self, cache: state.Cache) -> Any:
        """The language model's output for the prompt's last token."""
        inputs, self._embedded = self._inputs(cache, 1), None
        token = as_array(self.prompt.ids[-1:])[None]
        return self._model.language_model(token, cache=cache, **inputs)

    def _inputs(self, cache: state.Cache, num_tokens: int) -> Inputs:
        start = max(state.token_counts(cache), default=0)
        self._embedded = self._embedded or Embedded(self.prompt, self._model, start)
        return self._embedded.step(start, start + num_tokens)

    def _quantize(self, cache: state.Cache, start: int) -> None:
        options = self.options
        vlm_compat.maybe_quantize_kv_cache(cache, start, options.kv_group_size, options.kv_bits)
