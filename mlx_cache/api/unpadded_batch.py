"""``batch_generate`` without padding: each prompt is prefilled alone, and all decode together."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, GenerationBatch
from mlx_lm.generate_utils import BatchCounters, BatchCountersSnapshot, BatchStats
from mlx_lm.models.cache import KVCache, TokenBuffer

from mlx_cache.models.batching.batches import new_decode_batch
from mlx_cache.models.runner import MLXRunner, as_array
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.sharing import SharedPrefixes

_STEPS_BETWEEN_CLEARS = 512  # of MLX's pool of freed buffers, as in mlx-lm


@dataclass
class _Sequence:
    request: CachedRequest[MLXRunner]
    tokens_left: int
    token: mx.array  # the next step feeds it: the prompt's last, and then each of the reply's
    context: TokenBuffer | None  # the tokens before it, for logits processors
    logprobs: mx.array | None = None  # from which it was drawn


class UnpaddedGeneration:
    """It gives the responses and the statistics that mlx-lm's ``BatchGenerator`` would."""

    def __init__(
        self,
        runner: MLXRunner,
        settings: BatchGenerator,
        stop_tokens: set[int],
        prefixes: SharedPrefixes | None,
    ) -> None:
        """``settings`` never runs: it holds the caller's options, with mlx-lm's defaults."""
        self._settings, self._stop_tokens, self._prefixes = settings, stop_tokens, prefixes
        self._batch = new_decode_batch(runner)
        self._running: dict[int, _Sequence] = {}
        self._counters = BatchCounters()
        runner.spare_tokens = KVCache.step  # no more than a cold run leaves

    @contextlib.contextmanager
    def stats(self) -> Iterator[BatchStats]:
        stats, start = BatchStats(), BatchCountersSnapshot(**asdict(self._counters))
        yield stats
        stats += BatchCountersSnapshot.between(
            start, BatchCountersSnapshot(**asdict(self._counters))
        )

    def responses(
        self, requests: Sequence[CachedRequest[MLXRunner]], limits: Sequence[int]
    ) -> Iterator[GenerationBatch.Response]:
        """A response's ``uid`` is its request's index. A request is restored when there is room."""
        waiting = deque(range(len(requests)))
        while waiting or self._running:
            with mx.stream(self._settings.stream):
                while waiting and len(self._running) < self._settings.completion_batch_size:
                    uid = waiting.popleft()
                    self._admit(uid, requests[uid], limits[uid])
                responses = self._step()
                for response in responses:
                    if response.finish_reason:
                        request = self._running.pop(response.uid).request
                        response.prompt_cache = self._batch.remove(response.uid)
                        request.confirm_reply()
                        request.finish(resident=not waiting)
                        request.release_cache()
            yield from responses

    def _admit(self, uid: int, request: CachedRequest[MLXRunner], limit: int) -> None:
        if self._prefixes:
            request.restore()
            self._prefixes.share(request)
        else:  # the store is then the only way to share
            for other in self._running.values():
                other.request.commit_prefill_for(request)
            request.restore()
        head, started = request.tokens[:-1], time.perf_counter()
        self._counters.prompt_tokens += len(head) - request.position
        with request.ending_early_on_error():
            request.prefill(len(head))
        self._counters.prompt_time += time.perf_counter() - started
        context = TokenBuffer(head.tolist()) if self._settings.logits_processors else None
        self._running[uid] = _Sequence(request, limit, as_array(request.tokens[-1:]), context)
        self._batch.add(uid, request.cache)

    def _step(self) -> list[GenerationBatch.Response]:
        """Start the next step, and only then wait for the tokens that it is fed."""
        counters, running, started = self._counters, self._running, time.perf_counter()
        for sequence in running.values():
            sequence.request.before_step(can_undo=False)
        logits = self._batch.step({uid: sequence.token for uid, sequence in running.items()})
        if self._settings.logits_processors:
            rows = zip(running.values(), logits[:, None], strict=True)
            logits = mx.concatenate([self._processed(*row) for row in rows])
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        drawn = list(zip(self._settings.sampler(logprobs).reshape(-1, 1), logprobs, strict=True))
        mx.async_eval(drawn, [each.context.state for each in running.values() if each.context])
        responses = []
        for (uid, sequence), following in zip(running.items(), drawn, strict=True):
            if sequence.logprobs is not None:
                responses.append(self._response(uid, sequence))
            sequence.token, sequence.logprobs = following
        counters.decode_time += time.perf_counter() - started
        counters.generation_tokens += len(responses)
        counters.generation_steps += bool(responses)
        if responses and counters.generation_steps % _STEPS_BETWEEN_CLEARS == 0:
            mx.clear_cache()
        return responses

    def _processed(self, sequence: _Sequence, logits: mx.array) -> mx.array:
        assert sequence.context is not None
        context = sequence.context.update_and_fetch(sequence.token)
        for processor in self._settings.logits_processors:
            logits = processor(context, logits)
        return logits

    def _response(self, uid: int, sequence: _Sequence) -> GenerationBatch.Response:
        token = int(sequence.token.item())  # type: ignore[arg-type]
        sequence.request.on_token(token)
        sequence.tokens_left -= 1
        ending = None if sequence.tokens_left else "length"
        reason = "stop" if token in self._stop_tokens else ending
        return GenerationBatch.Response(uid, token, sequence.logprobs, reason, None, None)
