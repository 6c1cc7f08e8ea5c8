"""Driving requests through mlx-lm's ``BatchGenerator``, for a padded ``batch_generate``."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator

from mlx_cache.models import compat as mlx_lm_compat
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.passes import spaced_cuts
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.sharing import SharedPrefixes

_Request = CachedRequest[MLXRunner]


@dataclass
class _Sequence:
    uid: int  # as the caller knows it; mlx-lm gives it another when it is admitted
    request: _Request
    settings: dict[str, list[Any]]  # for ``insert_segments``, a list of one each
    start: int = 0  # the position at which it joined the batch
    is_decoding: bool = False
    inside: dict[int, Any] = field(default_factory=dict)  # captured in the last prefill step


class CachedBatch:
    """A request waits here until the batch has room for it, and is only then restored."""

    def __init__(self, model: Any, requests: Sequence[_Request], **keywords: Any) -> None:
        """``requests`` are all that will be added, so that they can share their prefixes."""
        mlx_lm_compat.require_names("batches")
        forward = weakref.WeakMethod(self._forward)  # a cycle would keep the batch's caches alive
        self.generator = BatchGenerator(lambda *a, **k: forward()(*a, **k), **keywords)  # type: ignore[misc]
        self._model = model
        self._prefixes = SharedPrefixes(requests, self.generator.completion_batch_size)
        self._uids = itertools.count()
        self._waiting: dict[int, _Sequence] = {}  # by the caller's uid, the oldest first
        self._running: dict[int, _Sequence] = {}  # by mlx-lm's uid
        self._stepped: list[_Request] = []  # those that gave a token in the last step
        self._finished: list[_Request] = []
        self._has_admitted = False  # in this step

    def add(self, request: _Request, **settings: list[Any]) -> int:
        uid = next(self._uids)
        self._waiting[uid] = _Sequence(uid, request, settings)
        return uid

    def next(self) -> tuple[list[Any], list[Any]]:
        """One step: mlx-lm's reports on the prompts, and on the generated tokens."""
        self.commit_finished()
        with mx.stream(self.generator.stream):
            while self._stepped:
                self._stepped.pop().before_step(can_undo=False)
            self._admit()
            mlx_lm_compat.unwind_rings(mlx_lm_compat.prefill_batch(self.generator).prompt_cache)
            prefilled, generated = self.generator.next()
            for report in prefilled:
                self._on_prefill(report)
            for response in generated:
                self._on_token(response)
        return prefilled, generated

    def commit_finished(self) -> None:
        """Store the sequences that have ended. It waits until their last tokens are out."""
        with mx.stream(self.generator.stream):
            while self._finished:
                request = self._finished.pop(0)
                request.finish(resident=not self._waiting)
                request.release_cache()

    def close(self) -> None:
        self.commit_finished()
        self.generator.close()

    def _admit(self) -> None:
        generator, running = self.generator, self._running.values()
        decoding = sum(each.is_decoding for each in running)
        prefilling = len(running) - decoding
        room = min(generator.prefill_batch_size, generator.completion_batch_size - decoding)
        admitted = list(itertools.islice(self._waiting, max(0, room - prefilling)))
        self._has_admitted = bool(admitted)
        for uid in admitted:
            sequence = self._waiting.pop(uid)
            request = sequence.request
            request.runner.spare_tokens = 0  # the batch copies the rows into arrays of its own
            request.restore()
            self._prefixes.share(request)
            sequence.start, tokens = request.position, request.tokens.tolist()
            edges = itertools.pairwise([sequence.start, *request.remaining_cuts(), len(tokens)])
            (inner,) = generator.insert_segments(
                [[tokens[start:end] for start, end in edges]],
                caches=[request.cache],
                all_tokens=[tokens[: sequence.start]],
                **sequence.settings,
            )
            request.lend_cache(functools.partial(_extract, generator, inner))
            self._running[inner] = sequence

    def _forward(self, tokens: mx.array, cache: Any) -> Any:
        """The model, as the generator sees it. A prefill step captures checkpoints on the way."""
        if self._has_admitted:
            mlx_lm_compat.make_room(cache, tokens.shape[1])
        batch = mlx_lm_compat.prefill_batch(self.generator)
        rows = [self._running[uid] for uid in batch.uids] if cache is batch.prompt_cache else []
        wanted = []
        for row, request in enumerate(sequence.request for sequence in rows):
            wanted += [(cut, row) for cut in request.cuts_inside(request.remaining_cuts()[0])]
        if len(rows) > 1:
            wanted = spaced_cuts(wanted, tokens.shape[1])
        if not wanted:
            return self._model(tokens, cache=cache)
        model, states = rows[0].request.runner.in_segments(cache, wanted)
        logits = model(tokens, cache=cache)
        for (cut, row), state in states.items():
            rows[row].inside[cut] = state
        return logits

    def _on_prefill(self, report: Any) -> None:
        sequence = self._running[report.uid]
        report.uid, sequence.is_decoding = sequence.uid, report.end_of_prompt
        if not report.end_of_prompt:
            inside, sequence.inside = sequence.inside, {}
            sequence.request.on_prefill(sequence.start + report.progress[0], inside)

    def _on_token(self, response: Any) -> None:
        sequence = self._running[response.uid]
        request = sequence.request
        request.on_token(response.token)
        if response.finish_reason is None:
            self._stepped.append(request)
        else:
            request.adopt_cache(response.prompt_cache)
            self._finished.append(self._running.pop(response.uid).request)
        response.uid = sequence.uid


def _extract(generator: Any, uid: int) -> Any:
    """One sequence's cache. It is lazy, so only the layers that are used get copied."""
    return generator.extract_cache([uid])[uid][0]
