"""The replies that are being generated: together in one batch, or each with a draft model."""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.generate import speculative_generate_step

from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.models.batching.batches import Batching, MixedBatch, batching_verdict
from mlx_cache.models.ranks import MLXRanks
from mlx_cache.models.runner import MLXRunner, as_array

_CLEAR_POOL_STEPS = 256  # as in mlx-lm


class Decoder(ABC):
    """A member whose job is over stays until it is told to leave."""

    pads = False

    @abstractmethod
    def join(self, sequence: LiveSequence) -> None:
        """Its cache holds all but the prompt's last token."""

    @abstractmethod
    def leave(self, sequence: LiveSequence) -> None:
        """Give the request its cache back."""

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def agree_to_pause(self, is_wanted: bool) -> bool:
        """Whether a run of steps ends here. Every rank gets the same answer."""

    def catch_up(self) -> None:
        """Tell each job the token that is being computed for it, before other work delays it."""
        return


@dataclass
class _Member:
    token: mx.array  # the next to feed, of shape (1,)
    logprobs: mx.array | None = None  # from which it was drawn; None for the prompt's last
    is_told: bool = False


class BatchDecoder(Decoder):
    """As mlx-lm does, it starts the pass that feeds a token before it waits for that token, so the
    device is never idle. A reply's last token is fed too, for the next turn to go on from."""

    def __init__(self, runner: MLXRunner, batching: Batching | None) -> None:
        self._batch = MixedBatch(runner, batching)
        self.pads = batching is Batching.PADDED and batching_verdict(runner).allows_padding
        self._members: dict[LiveSequence, _Member] = {}
        self._num_steps, self._ranks = 0, runner.ranks
        self._wants_pause = False
        self._pauses = deque[mx.array](maxlen=2)  # as sent with the last two steps' tokens

    def join(self, sequence: LiveSequence) -> None:
        request = sequence.request
        if sequence.sampler.processors:
            sequence.sampler.begin(as_array(request.inputs[:-1]))
        self._batch.add(sequence, *sequence.for_decoding())
        self._members[sequence] = _Member(as_array(request.inputs[-1:]))
        request.lend_cache(functools.partial(self._batch.cache_of, sequence))

    def leave(self, sequence: LiveSequence) -> None:
        del self._members[sequence]
        sequence.request.adopt_cache(self._batch.remove(sequence))

    def step(self) -> None:
        fed = self._members
        for sequence in fed:
            sequence.request.before_step(can_undo=not self.pads)
        logits = self._batch.step({sequence: member.token for sequence, member in fed.items()})
        self._members = self._sample(logits)
        for sequence, member in fed.items():
            sequence.status.position += 1
            if member.logprobs is not None:
                token = self._tell(sequence, member)
                is_end = token in sequence.runner.tokenizer.eos_token_ids
                sequence.request.on_token(token, is_end_token=is_end)
        self._num_steps += 1
        if self._num_steps % _CLEAR_POOL_STEPS == 0:
            mx.clear_cache()
        if any(member.logprobs is None for member in fed.values()) and not self._has_ended():
            self.catch_up()  # a first token does not wait for the next pass to be built

    def catch_up(self) -> None:
        for sequence, member in self._members.items():
            if member.logprobs is not None:
                self._tell(sequence, member)
        if self._has_ended():
            self.step()

    def agree_to_pause(self, is_wanted: bool) -> bool:
        """Rank 0's wish travels with the next step's tokens, so that no rank waits for it."""
        self._wants_pause = is_wanted
        if self._ranks.size == 1 or self._has_ended():
            return is_wanted or self._has_ended()
        return len(self._pauses) == 2 and bool(self._pauses[0].item())

    def _has_ended(self) -> bool:
        return any(sequence.has_ended for sequence in self._members)

    def _sample(self, logits: mx.array) -> dict[LiveSequence, _Member]:
        if self._ranks.size > 1:  # before the samplers, which only rank 0 has, enter the graph
            mx.async_eval(logits)
        self._await_constrained(logits)
        plain = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        greedy, members = mx.split(mx.argmax(plain, axis=-1), len(self._members)), {}
        arrays: list[Any] = []
        for row, (sequence, member) in enumerate(self._members.items()):
            sampler, own = sequence.sampler, slice(row, row + 1)
            if sequence.runner.options.kv_bits is not None:
                sequence.runner.end_step(self._batch.cache_of(sequence))
            logprobs = plain[own]
            is_processed = sampler.processors or sampler.is_constrained
            if is_processed:
                processed = _processed(sequence, member.token, logits[own])
                logprobs = processed - mx.logsumexp(processed, keepdims=True)
            is_plain = sampler.is_greedy and not is_processed
            members[sequence] = _Member(greedy[row] if is_plain else sampler(logprobs), logprobs)
            arrays += [] if is_plain else sampler.state
            arrays += [] if sequence.job.sampling.top_logprobs is None else [logprobs]
        _draw_with_callers_sampler(members)
        if isinstance(self._ranks, MLXRanks):
            self._take_first_ranks_tokens(self._ranks, list(members.values()))
        mx.async_eval([member.token for member in members.values()], arrays, list(self._pauses))
        return members

    def _take_first_ranks_tokens(self, ranks: MLXRanks, members: list[_Member]) -> None:
        """Only rank 0 has the samplers. Other Macs might also round a near tie another way."""
        own = [*(member.token for member in members), mx.array([self._wants_pause], mx.uint32)]
        *tokens, pause = mx.split(ranks.of_first(mx.concatenate(own)), len(own))
        self._pauses.append(pause)
        self._wants_pause = False
        for member, token in zip(members, tokens, strict=True):
            member.token = token

    def _await_constrained(self, logits: mx.array) -> None:
        """A mask depends on the token that is being fed. The pass is started before that token is
        waited for, so masks are computed while the device runs."""
        constrained = [each for each in self._members if each.sampler.is_constrained]
        if constrained:
            mx.async_eval(logits)
        for sequence in constrained:
            self._tell(sequence, self._members[sequence])

    def _tell(self, sequence: LiveSequence, member: _Member) -> int:
        token = int(member.token.item())  # type: ignore[arg-type]
        if not member.is_told and member.logprobs is not None:
            member.is_told = True
            sequence.tell_token(token, member.logprobs)
        return token


class DraftDecoder(Decoder):
    """Each reply has a generator of mlx-lm's, and they take turns."""

    def __init__(self) -> None:
        self._members: dict[LiveSequence, Generator[Any, None, None]] = {}

    def join(self, sequence: LiveSequence) -> None:
        request, runner = sequence.request, sequence.runner
        options = runner.options
        masks = [functools.partial(_masked_draft, sequence)] * sequence.sampler.is_constrained
        # mlx-lm may be unable to divide a bypassed model's cache, so it starts again with its own.
        start, cache = (0, None) if request.is_bypassed else (request.position, request.cache)
        self._members[sequence] = speculative_generate_step(
            as_array(request.inputs[start:]),
            runner.target.model,
            options.draft_model,
            mx.default_stream(mx.default_device()),
            num_draft_tokens=options.num_draft_tokens,
            max_tokens=sequence.job.max_tokens,
            sampler=sequence.sampler,
            logits_processors=[*sequence.sampler.processors, *masks],
            prompt_cache=cache,
            prefill_step_size=options.prefill_step_size,
            kv_bits=options.kv_bits,
            kv_group_size=options.kv_group_size,
            quantized_kv_start=options.quantized_kv_start,
        )

    def leave(self, sequence: LiveSequence) -> None:
        self._members.pop(sequence).close()  # which rewinds the tokens that were not accepted

    def agree_to_pause(self, is_wanted: bool) -> bool:
        return True  # one step gives several tokens, and so may outgrow the room sooner

    def step(self) -> None:
        for sequence, steps in self._members.items():
            if not sequence.job.is_over:
                sequence.request.before_step()
                token, logprobs, _ = next(steps)
                _end_if_failed(sequence)
                sequence.tell_token(token, logprobs)
                sequence.request.on_token(token)
                sequence.status.position = sequence.request.position


def _draw_with_callers_sampler(members: dict[LiveSequence, _Member]) -> None:
    """As in mlx-lm's batch, one call draws for all of them, in the order of their prompts."""
    ordered = sorted((s for s in members if s.job.sampling.sampler), key=lambda s: s.status.id)
    if ordered and (draw := ordered[0].job.sampling.sampler):
        logprobs: list[Any] = [members[sequence].logprobs for sequence in ordered]
        tokens = draw(mx.concatenate(logprobs)).astype(mx.uint32).reshape(-1, 1)
        for sequence, token in zip(ordered, tokens, strict=True):
            members[sequence].token = token


def _processed(sequence: LiveSequence, fed: mx.array, logits: mx.array) -> mx.array:
    sampler = sequence.sampler
    if sampler.processors:
        logits = sampler.processed(fed, logits)
    if sampler.is_constrained and not sequence.job.is_over:
        logits = sampler.masked(sequence.reply, logits)
        _end_if_failed(sequence)
    return logits


def _masked_draft(sequence: LiveSequence, tokens: mx.array, logits: mx.array) -> mx.array:
    """For both models. ``tokens`` are the prompt's last, the reply, and those not yet accepted.
    With no draft tokens, mlx-lm passes only the latest."""
    has_drafts = sequence.runner.options.num_draft_tokens
    reply: Any = tokens[1:].tolist() if has_drafts else sequence.reply
    return sequence.sampler.masked(reply, logits)


def _end_if_failed(sequence: LiveSequence) -> None:
    """Its cache is sound, so it leaves as a cancelled job does, and the others go on."""
    if sequence.sampler.failure and not sequence.job.is_over:
        sequence.job.is_over = True
        sequence.job.tell(sequence.sampler.failure.with_traceback(None))
