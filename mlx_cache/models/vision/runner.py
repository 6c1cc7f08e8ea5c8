"""The ``ModelRunner`` for mlx-vlm's models."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlx_cache.layers import LayerState, state
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner, as_array, feed
from mlx_cache.models.vision import compat
from mlx_cache.models.vision.options import ONE_PASS
from mlx_cache.models.vision.picture import Inputs
from mlx_cache.models.vision.prompt import Embedded, VisionPrompt
from mlx_cache.models.vision.tower import Tower
from mlx_cache.models.vision.tracked import ShiftedCache, TrackedVLM, View
from mlx_cache.reuse.checkpoints import Boundaries
from mlx_cache.tokens import Tokens


class VLMRunner(MLXRunner):
    """Runs prompts of text alone. It keeps the model alive."""

    tower: Tower | None = None  # if the model is a server's own, and its tower may be released

    def __init__(self, tracked: TrackedVLM, options: Options, tokenizer: Any = None) -> None:
        super().__init__(tracked, options, tokenizer)
        self.original = tracked.original()

    def with_prompt(self, prompt: VisionPrompt) -> "PictureRunner":
        """Return a runner for that prompt, on any thread, since the model is not looked at."""
        return PictureRunner(self, prompt)

    def refusal(self, num_tokens: int) -> str | None:
        if self.options.kv_bits is not None and (
            self.options.prefill_step_size == ONE_PASS
            or self.target.layout.config.has_rotating_layers()
        ):
            return "kv_bits is not cached with sliding windows, or with a prefill in one pass"
        return super().refusal(num_tokens)

    def is_current(self) -> bool:
        """A server's own model never changes, though its tower's weights come and go."""
        return self.tower is not None or super().is_current()

    def batch_refusal(self) -> str | None:
        return "mlx-lm cannot pad mlx-vlm's caches"

    def _quantize(self, cache: state.Cache, start: int) -> None:
        options = self.options
        compat.maybe_quantize_kv_cache(cache, start, options.kv_group_size, options.kv_bits)


class PictureRunner(VLMRunner):
    """Runs one prompt with pictures, and the text that follows. Other runners serve many."""

    def __init__(self, shared: VLMRunner, prompt: VisionPrompt) -> None:
        vars(self).update(vars(shared))
        self.shared, self.prompt = shared, prompt
        self.target = replace(shared.target, model=View(shared.original))
        self._model = self.target.model.vlm
        if self.vocab_size:  # an image token need not have an embedding
            self.vocab_size = max(self.vocab_size, prompt.family.image_token + 1)
        if prompt.is_bidirectional:  # as in mlx-vlm, so that no pass ends inside a picture
            self.options = replace(
                self.options,
                prefill_step_size=ONE_PASS,
                quantized_kv_start=self.options.kv_start,
                rounds_kv_start=False,
            )
            self.schedule = replace(self.schedule, step=ONE_PASS, stores_quantized_reply=False)
            prompt.family.adapt(self._model.language_model)

    @functools.cached_property
    def embedded(self) -> Embedded:
        return Embedded(self.prompt, self._model, self.tower)

    def forget_pictures(self) -> None:
        """Let go of what the tower has made of them."""
        vars(self).pop("embedded", None)

    def boundaries(self, prompt: Tokens) -> Boundaries:
        """Add the pictures' edges, where other questions and other pictures will part."""
        found, spans = super().boundaries(prompt), self.prompt.spans
        if spans:
            found.system_ends.update({spans[0].start, spans[-1].start, spans[-1].end} - {0})
        return found

    def fitting_width(self, position: int, width: int) -> int:
        if self.prompt.is_bidirectional:  # its one pass has no cuts that a checkpoint could follow
            return width
        return super().fitting_width(position, width)

    def step_end(self, start: int, wanted: int) -> int:
        """Return where a step that was to end at ``wanted`` must end instead: not inside a picture
        whose tokens see each other, and not past the prompt's end if it begins before that."""
        prompt = self.prompt
        for span in prompt.spans_in(wanted, wanted) if prompt.is_bidirectional else ():
            return span.start if span.start > start else span.end
        return min(wanted, len(prompt.ids)) if start < len(prompt.ids) else wanted

    def feed(
        self, cache: state.Cache, tokens: Tokens, embeddings: Any = None, cuts: Sequence[int] = ()
    ) -> Mapping[int, LayerState]:
        start = max(state.token_counts(cache), default=0)
        end = start + len(tokens)
        assert self.step_end(start, end) == end, "this pass would change the model's answer"
        wanted = [(cut, 0) for cut in cuts]
        with self._for_step(cache, len(tokens)) as runner:
            model, states = runner.in_segments(cache, wanted) if cuts else (runner.target.model, {})
            if start < len(self.prompt.ids):
                feed(functools.partial(model, **self.embedded.step(start, end)), cache, tokens)
            else:
                feed(model, self.shifted(cache), tokens)
        return {cut: state for (cut, _), state in states.items()}

    def shifted(self, cache: state.Cache) -> state.Cache:
        """Wrap the layers with their shift of positions, so that any view can run later text."""
        return ShiftedCache(cache, self.embedded.positions.get("rope_deltas", 0))

    def run_last_token(self, cache: state.Cache) -> Any:
        """Return the language model's output for the prompt's last token."""
        length = len(self.prompt.ids)
        inputs: Inputs = self.embedded.step(length - 1, length)
        token = as_array(self.prompt.ids[-1:])[None]
        return self._model.language_model(token, cache=cache, **inputs)
