"""A prompt with pictures: the tokens by which it is known, and what the model is fed."""

import hashlib
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_cache.inputs.tokens import as_tokens
from mlx_cache.runners.vlm_families import Family, Inputs, Picture


class NoKeyError(Exception):
    """The tokens and pictures do not tell all that decides this prompt's state."""


class Span(NamedTuple):
    start: int
    end: int
    picture: Picture


class VisionPrompt:
    """``ids`` are the model's. ``keys`` have a picture's own negative id for each of its tokens."""

    def __init__(self, family: Family, prepared: dict[str, Any]) -> None:
        """``prepared`` is what the processor made of the prompt."""
        ids, mask = prepared["input_ids"], prepared["mask"]
        if ids.ndim != 2 or len(ids) != 1 or (mask is not None and not np.all(np.equal(mask, 1))):
            raise NoKeyError("the prompt is a batch, or is masked")
        self.family, self.ids = family, as_tokens(ids)
        self.inputs = {n: prepared[n] for n in family.picture_inputs if prepared.get(n) is not None}
        self.token_types = family.token_types(prepared)
        self.spans = self._find_spans()
        self.is_bidirectional = bool(self.spans) and family.is_bidirectional(prepared)
        if refusal := self._refusal():
            raise NoKeyError(refusal)
        self.keys = self.ids.copy()
        for span in self.spans:
            self.keys[span.start : span.end] = self._key(span)

    def _find_spans(self) -> list[Span]:
        pictures = self.family.split(self.inputs) if "pixel_values" in self.inputs else []
        at = np.flatnonzero(self.ids == self.family.image_token)
        edges = np.cumsum([0, *(picture.num_tokens for picture in pictures)])
        if edges[-1] != len(at) or not all(picture.num_tokens for picture in pictures):
            raise NoKeyError(f"the prompt has {len(at)} image tokens, and its pictures {edges[-1]}")
        spans = [
            Span(int(at[first]), int(at[end - 1]) + 1, picture)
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
        types = self.token_types
        if types is not None and not np.array_equal(types, [ids == family.image_token]):
            return "the token types mark other tokens than the pictures'"
        starts = [span.start for span in spans]
        if self.is_bidirectional and {span.end for span in spans} & {*starts, len(ids)}:
            return "a picture whose tokens see each other is not followed by text"
        return family.refusal(ids, starts)

    def _key(self, span: Span) -> int:
        """It covers the position, so that a request can resume between two equal pictures."""
        digest = hashlib.sha256(repr((span.start, span.end, self.is_bidirectional)).encode())
        for name, array in span.picture.inputs.items():
            digest.update(repr((name, str(array.dtype), array.shape)).encode())
            digest.update(np.ascontiguousarray(array.view(mx.uint8)).data)
        return -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)


class Embedded:
    """A prompt from one position on. The vision tower sees only the pictures that lie there."""

    def __init__(self, prompt: VisionPrompt, model: Any, start: int) -> None:
        family, ids = prompt.family, mx.array(prompt.ids.astype(np.int32))[None]
        pictures = [span.picture for span in prompt.spans if span.start >= start]
        inputs = family.join(pictures) if pictures else {}
        self._prompt, self._start = prompt, start
        self._features = model.get_input_embeddings(ids[:, start:], **inputs)
        self._positions = family.positions(model.language_model, ids, prompt.inputs)

    def step(self, start: int, end: int) -> Inputs:
        """The language model's keywords for the tokens in ``[start, end)``."""
        prompt, features = self._prompt, self._features
        own = slice(start - self._start, end - self._start)
        has_picture = any(span.start < end and start < span.end for span in prompt.spans)
        inputs: Inputs = self._positions | {
            "inputs_embeds": features.inputs_embeds[:, own],
            "has_image_tokens": has_picture,
            "logits_to_keep": 1,
        }
        if "position_ids" in inputs:
            inputs["position_ids"] = inputs["position_ids"][..., start:end]
        if features.per_layer_inputs is not None:
            inputs["per_layer_inputs"] = features.per_layer_inputs[:, own]
        if has_picture and prompt.token_types is not None:
            inputs["mm_token_type_ids"] = prompt.token_types[:, start:end]
        if has_picture and features.deepstack_visual_embeds is not None:
            # The model finds a step's share of these by the cache's offset.
            skipped = [(0, 0), (self._start, 0)]
            inputs["visual_pos_masks"] = mx.pad(features.visual_pos_masks, skipped)
            inputs["deepstack_visual_embeds"] = features.deepstack_visual_embeds
        return inputs
