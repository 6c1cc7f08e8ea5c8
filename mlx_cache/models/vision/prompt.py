"""A prompt with pictures: the tokens by which it is known, and what the model is fed."""

import math
import time
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import mlx.core as mx
import numpy as np

from mlx_cache.models.runner import as_array
from mlx_cache.models.segments import ModulePath, hooked, modules_by_path
from mlx_cache.models.vision.families import Family
from mlx_cache.models.vision.picture import Inputs, Picture
from mlx_cache.models.vision.tower import Tower
from mlx_cache.tokens import Tokens, as_tokens


class NoKeyError(Exception):
    """The tokens and pictures do not tell all that decides this prompt's state."""


class PictureSpan(NamedTuple):
    start: int
    end: int
    picture: Picture


class VisionPrompt:
    """A prompt. ``ids`` are the model's, and ``keys`` have each picture's own negative id."""

    def __init__(
        self, family: Family, ids: Tokens, pictures: list[Picture], *, has_token_types: bool
    ) -> None:
        """``has_token_types`` says whether the model is told which tokens are the pictures'."""
        self.family, self.ids, self.has_token_types = family, ids, has_token_types
        self.spans = self._find_spans(pictures)
        self.is_bidirectional = bool(self.spans) and family.is_bidirectional(has_token_types)
        if refusal := self._refusal():
            raise NoKeyError(refusal)
        self.keys = self.ids.copy()
        for start, end, picture in reversed(self.spans):  # the latest pixels may still be at hand
            self.keys[start:end] = picture.key(start, self.is_bidirectional)

    @classmethod
    def of(cls, family: Family, prepared: Inputs) -> Self:
        """Build the prompt from the processor's output."""
        ids, mask = prepared["input_ids"], prepared["mask"]
        if ids.ndim != 2 or len(ids) != 1 or (mask is not None and not np.all(np.equal(mask, 1))):
            raise NoKeyError("the prompt is a batch, or is masked")
        tokens, types = as_tokens(ids), family.token_types(prepared)
        prompt = cls(family, tokens, family.pictures(prepared), has_token_types=types is not None)
        if types is not None and not np.array_equal(types, [tokens == family.image_token]):
            raise NoKeyError("the token types mark other tokens than the pictures'")
        return prompt

    def spans_in(self, start: int, end: int) -> list[PictureSpan]:
        """Return the pictures that have a token in ``[start, end)``."""
        return [span for span in self.spans if span.start < end and start < span.end]

    def prefetch(self, start: int) -> None:
        """Begin to read the pixels of the first picture from that position on."""
        for span in self.spans_in(start, len(self.ids))[:1]:
            span.picture.prefetch()

    def scratch_nbytes(self, start: int, step_tokens: int) -> int:
        """Return a bound on what the pictures from that position on need beside the cache: the
        tower's work on one, and the embeddings of those that one step reaches."""
        family, pictures = self.family, [s.picture for s in self.spans_in(start, len(self.ids))]
        sizes = [each.num_tokens for each in pictures]
        num_embedded = min(sum(sizes), step_tokens + 2 * max(sizes, default=0))
        tower_nbytes = max(map(family.scratch_nbytes, pictures), default=0)
        return tower_nbytes + num_embedded * family.embedding_nbytes()

    def _find_spans(self, pictures: list[Picture]) -> list[PictureSpan]:
        at = np.flatnonzero(self.ids == self.family.image_token)
        edges = np.cumsum([0, *(picture.num_tokens for picture in pictures)])
        if edges[-1] != len(at) or not all(picture.num_tokens for picture in pictures):
            raise NoKeyError(f"the prompt has {len(at)} image tokens, and its pictures {edges[-1]}")
        spans = [
            PictureSpan(int(at[first]), int(at[end - 1]) + 1, picture)
            for (first, end), picture in zip(pairwise(edges), pictures, strict=True)
        ]
        if any(end - start != picture.num_tokens for start, end, picture in spans):
            raise NoKeyError("there is text among one picture's tokens")
        return spans

    def _refusal(self) -> str | None:
        family, ids, spans = self.family, self.ids, self.spans
        for name in ("audio_token_id", "video_token_id"):
            if np.any(ids == getattr(family.config, name, None)):
                return "audio and video are not cached"
        starts = [span.start for span in spans]
        if self.is_bidirectional and {span.end for span in spans} & {*starts, len(ids)}:
            return "a picture whose tokens see each other is not followed by text"
        return family.refusal(ids, starts)


class Embedded:
    """A prompt's embeddings, step by step. The vision tower sees one picture at a time, and only
    those that a step reaches."""

    def __init__(self, prompt: VisionPrompt, model: Any, tower: Tower | None = None) -> None:
        self._tower = tower
        self._seeing: Iterator[None] | None = None  # a picture that is part of the way through
        self._prompt, self._model, self._ids = prompt, model, as_array(prompt.ids)[None]
        pictures = [span.picture for span in prompt.spans]
        self.positions = prompt.family.positions(model.language_model, self._ids, pictures)
        self._seen: dict[int, Any] = {}  # what the model has made of a picture, by its start

    def see_next(self, start: int, end: int, within_s: float = math.inf) -> bool:
        """Run the tower on the next picture that the step ``[start, end)`` lacks, if there is one.
        After that many seconds it stops between two blocks, and the next call goes on."""
        lacking = (s for s in self._prompt.spans_in(start, end) if s.start not in self._seen)
        if self._seeing is None and (span := next(lacking, None)):
            self._seeing = self._see(span)
        if self._seeing is None:
            return False
        deadline = time.perf_counter() + within_s
        if not any(time.perf_counter() >= deadline for _ in self._seeing):
            self._seeing = None
        return True

    def _see(self, span: PictureSpan) -> Iterator[None]:
        """Embed one picture, and pause after each block of the tower."""
        prompt, outputs = self._prompt, deque[Any]()

        def note(path: ModulePath, block: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
            outputs.append(block(*args, **kwargs))
            return outputs[-1]

        if self._tower and not self._tower.is_loaded:
            self._tower.load()
            yield
        inputs = prompt.family.as_keywords(span.picture.inputs())
        prompt.prefetch(span.end)
        model = hooked(self._model, _tower_blocks(self._model), note)
        features = model.get_input_embeddings(self._ids[:, span.start : span.end], **inputs)
        while outputs:
            mx.eval(outputs.popleft())
            yield
        mx.eval(features.inputs_embeds, features.per_layer_inputs, features.deepstack_visual_embeds)
        self._seen[span.start] = features

    def step(self, start: int, end: int) -> Inputs:
        """Return the language model's keywords for the tokens in ``[start, end)``."""
        while self.see_next(start, end):
            pass
        prompt, spans = self._prompt, self._prompt.spans_in(start, end)
        pieces = self._pieces(start, end, spans)
        self._seen = {s.start: self._seen[s.start] for s in spans if s.end > end}

        def joined(name: str) -> mx.array:
            return mx.concatenate([getattr(features, name)[:, own] for features, own in pieces], 1)

        inputs: Inputs = self.positions | {
            "inputs_embeds": joined("inputs_embeds"),
            "has_image_tokens": bool(spans),
            "logits_to_keep": 1,
        }
        if "position_ids" in inputs:
            inputs["position_ids"] = inputs["position_ids"][..., start:end]
        if pieces[0][0].per_layer_inputs is not None:
            inputs["per_layer_inputs"] = joined("per_layer_inputs")
        is_picture = self._ids[:, start:end] == prompt.family.image_token
        if spans and prompt.has_token_types:
            inputs["mm_token_type_ids"] = is_picture.astype(mx.int32)
        deep = [
            [layer[own] for layer in features.deepstack_visual_embeds]
            for features, own in pieces
            if features.deepstack_visual_embeds is not None
        ]
        if deep:
            inputs["visual_pos_masks"] = is_picture
            inputs["deepstack_visual_embeds"] = [
                mx.concatenate(list(layer)) for layer in zip(*deep, strict=True)
            ]
        return inputs

    def _pieces(self, start: int, end: int, spans: list[PictureSpan]) -> list[tuple[Any, slice]]:
        """Return each picture's or stretch of text's features, with the step's slice of them."""
        edges = sorted({start, end, *(at for s in spans for at in s[:2] if start < at < end)})
        pieces = []
        for first, last in pairwise(edges):
            if span := next((s for s in spans if s.start <= first < s.end), None):
                features, origin = self._seen[span.start], span.start
            else:
                features, origin = self._model.get_input_embeddings(self._ids[:, first:last]), first
            pieces.append((features, slice(first - origin, last - origin)))
        return pieces


def _tower_blocks(model: Any) -> list[ModulePath]:
    """List the outermost modules beside the language model that are items of a list."""
    return [
        path
        for path, _ in modules_by_path(model)
        if path[:1] != ("language_model",)
        and [idx for idx, key in enumerate(path) if isinstance(key, int)] == [len(path) - 1]
    ]
