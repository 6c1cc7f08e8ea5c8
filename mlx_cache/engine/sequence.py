"""One job's state on the model's thread, and its dealings with its ``CachedRequest``."""

import copy
import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import mlx.core as mx
import numpy as np

from mlx_cache.engine.jobs import Job, Prompt, Started, Token
from mlx_cache.engine.policy import Phase, SequenceStatus
from mlx_cache.engine.sampling import Sampler
from mlx_cache.layers.state import Cache
from mlx_cache.models.batching.prefills import Row
from mlx_cache.models.runner import MLXRunner, as_array
from mlx_cache.reuse.keys import Images
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.passes import SPARE_TOKENS
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.sharing import WORTH_SHARING, can_fork, shareable_length
from mlx_cache.store import Cause
from mlx_cache.tokens import spared_by_xtc

if TYPE_CHECKING:
    from mlx_cache.models.vision.runner import VLMRunner


def open_request(
    manager: StoreManager, runner: MLXRunner, prompt: Prompt, **how: Any
) -> CachedRequest[MLXRunner]:
    """Make the prompt's request, on any thread. ``how`` are keywords of ``CachedRequest``."""
    images = Images.BY_CONTENT if prompt.pictures or prompt.vision else None
    key = prompt.tokens.copy() if images else prompt.tokens
    if prompt.vision:
        key[: len(prompt.vision.keys)] = prompt.vision.keys
    for start, _, token in prompt.pictures:
        others = np.flatnonzero(prompt.tokens[start:] != prompt.tokens[start])
        key[start : start + others[0]] = token
    how |= {"images": images, "inputs": prompt.tokens, "marks": prompt.marks}
    return CachedRequest(manager, runner, key, **how)


class LiveSequence:
    """A job inside the engine. Any thread may make one, and only the model's may then use it."""

    def __init__(
        self, job: Job, manager: StoreManager, runner: MLXRunner, vision: "VLMRunner | None" = None
    ) -> None:
        self.job, self._manager = job, manager
        pictured = job.prompt.vision
        self._pictured = vision.with_prompt(pictured) if vision and pictured else None
        assert self._pictured or not pictured, "the prompt was made for another model"
        self.runner = runner = self._pictured or copy.copy(runner)  # for its spare rows
        self.reply: list[int] = []  # the tokens that the job has been told
        self._has_last_token = False
        self._sampler: Sampler | None = None
        self._arrived, self._has_started = time.perf_counter(), False
        self.request = self._open(job.prompt, is_counted=job.is_counted)
        self.request.require_feedable()
        self.request.keys.prompt_chain()  # this may read a tier, so it is done here
        length, spans = len(job.prompt.tokens), self.request.keys.spans
        schedule = runner.schedule
        # Prefilling a reply again must give the state that decoding it gave, and the same draws.
        has_fixed_rows = schedule.quantize_from is None or schedule.stores_quantized_reply
        is_replayable = schedule.split_limit is None and has_fixed_rows
        self.status = SequenceStatus(
            0,
            length - bool(job.max_tokens),
            length + job.max_tokens,
            job.priority,
            fixed_width=schedule.step if spans[-1].fixed_splits else None,
            can_suspend=is_replayable or not job.max_tokens,
        )
        self.note_surplus()
        self.status.can_share_pass = self._is_plain_text

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            sampling, tokenizer = self.job.sampling, self.runner.tokenizer
            spared = spared_by_xtc(tokenizer) if sampling.xtc_probability else []
            self._sampler = Sampler(sampling, spared)
        return self._sampler

    @property
    def has_ended(self) -> bool:
        """Only rank 0 hears of a cancellation, so on several ranks that does not count here."""
        return self._has_last_token or (self.runner.ranks.size == 1 and self.job.is_over)

    @property
    def _is_plain_text(self) -> bool:
        """Whether the job has no pictures, awaits a reply, and allows passes of any width."""
        job = self.job
        has_pictures = job.prompt.pictures or job.prompt.vision
        return not has_pictures and job.max_tokens > 0 and self.status.fixed_width is None

    def can_borrow(self, lender: "LiveSequence", end: int) -> int:
        """Return how many of its tokens this sequence could take from the lender's prefill. The
        result may be 0 in place of any number below ``end``."""
        last = slice(max(0, end - WORTH_SHARING), end)  # which rules most lenders out at once
        is_alike = self.request.tokens[last].tobytes() == lender.request.tokens[last].tobytes()
        if not (is_alike and (lender.request.stores or lender.job.family == self.job.family)):
            return 0
        length = shareable_length(lender.request, self.request)
        is_useful = lender.request.stores or can_fork(lender.request, self.request, length)
        return length if is_useful else 0

    def admit(
        self, lender: "LiveSequence | None", length: int, saved_s: Callable[[int], float]
    ) -> int:
        """Restore it: from the lender's live cache if that stands at the fork, which is at
        ``length``. Else from the store, to which the lender first commits what it has. Returns how
        many tokens the lender gave."""
        request, status, started = self.request, self.status, time.perf_counter()
        stored = (
            min(self.runner.ranks.gather(request.stored_tokens())) if lender else status.position
        )
        unshared = min(stored, status.position)  # the lender may have committed since it came
        status.lender, status.borrowable_tokens = None, 0
        is_at_fork = lender is not None and lender.status.position == length
        if lender and length > stored:
            (lender.request.commit_as_fork if is_at_fork else lender.request.commit_prefill)()
        if lender and is_at_fork and length >= stored and can_fork(lender.request, request, length):
            # MLX copies no buffer for this, until one of the two writes to it.
            request.skip_to(length, copy.deepcopy(lender.request.current_cache()))
        else:
            self.runner.spare_tokens = min(SPARE_TOKENS, status.max_length - status.prefill_end + 1)
            request.restore()
            if lender and request.position > unshared:
                request.report(Cause.SHARED.of(request.position))
        self._embed_pictures()
        if self._pictured:
            self._pictured.prompt.prefetch(request.position)
        self._follow_request()
        shared_tokens = max(0, request.position - unshared) if lender else 0
        if not self._has_started:
            self._has_started, reuse, now = True, request.reuse, time.perf_counter()
            is_parted = any(reason.cause is Cause.PARTED for reason in request.reasons)
            shows_parting = is_parted and self.job.shows_text
            output = Started(
                *(reuse, tuple(request.reasons), request.refusal),
                parting=request.explain(is_urgent=True) if shows_parting else None,
                shared_tokens=shared_tokens,
                queued_s=started - self._arrived,
                saved_s=max(0.0, saved_s(reuse.cached_tokens) - (now - started)),
            )
            self.job.tell(output)
        return shared_tokens

    def note_surplus(self, excess_nbytes: int = 0) -> None:
        """Set the status's surplus: what the pictures that are still to come will need, and what
        the cache holds beyond the footprint, as was seen or as is foreseen."""
        start, runner, status = self.request.position, self._pictured, self.status
        nbytes = runner.prompt.scratch_nbytes(start, runner.schedule.step) if runner else 0
        status.tower_nbytes = runner.tower.nbytes if runner and runner.tower and nbytes else 0
        end, footprint = status.prefill_end, self.runner.footprint
        if runner and footprint and runner.prompt.is_bidirectional and start < end:
            late_nbytes = footprint.quantized_late().held(end) - footprint.held(end)
            excess_nbytes = max(excess_nbytes, late_nbytes)
        status.surplus_nbytes = nbytes + excess_nbytes

    def step_tokens(self, wanted: int) -> int:
        """Return how many tokens the next step takes, since some pictures cannot be divided."""
        start, runner = self.request.position, self._pictured
        return runner.step_end(start, start + wanted) - start if runner else wanted

    def see_next_picture(self, wanted: int, within_s: float) -> bool:
        """Run the tower for a while, if a step of about that many tokens still lacks a picture."""
        start, runner = self.request.position, self._pictured
        end = start + self.step_tokens(wanted)
        return bool(runner and runner.embedded.see_next(start, end, within_s))

    def for_decoding(self) -> tuple[Cache, MLXRunner]:
        """Return the cache to decode on, and the runner whose batch the sequence joins."""
        cache, runner = self.request.cache, self._pictured
        return (runner.shifted(cache), runner.shared) if runner else (cache, self.runner)

    def prefill(self, num_tokens: int, *, is_fork: bool, commits_steps: bool) -> None:
        request = self.request
        request.prefill(request.position + num_tokens, commit_steps=commits_steps)
        if is_fork:
            request.commit_as_fork()
        self._follow_request()

    def remaining_prefill(self) -> Row:
        request = self.request
        inputs = as_array(request.inputs[request.position : -1])[None]
        return Row(inputs, request.cache, request.cuts_inside(self.status.prefill_end))

    def on_shared_pass(self, row: Row) -> None:
        self.request.on_shared_pass(row.cache, row.captured)
        self._follow_request()

    def follow_reader(self) -> None:
        """Only rank 0 knows the reader, and all ranks must keep the same checkpoints."""
        if self.job.num_read is not None and self.runner.ranks.size == 1:
            num_fed = self.request.position - len(self.job.prompt.tokens)
            self.request.note_unread(max(0, num_fed - self.job.num_read))

    def tell_token(self, token: int, logprobs: mx.array, *, is_drafted: bool) -> None:
        job, wanted = self.job, self.job.sampling.top_logprobs
        if self.has_ended:
            return
        self.reply.append(token)
        finish: Literal["stop", "length"] | None = None
        if token in self.runner.tokenizer.eos_token_ids:
            finish = "stop"
        elif len(self.reply) == job.max_tokens:
            finish = "length"
        self._has_last_token, output = finish is not None, Token(token, finish, is_drafted)
        if job.is_over:
            return
        if wanted:
            values = np.array(logprobs.astype(mx.float32)).reshape(-1)
            count = min(wanted, len(values))
            top = np.argpartition(-values, count - 1)[:count]
            ranked = sorted(((int(t), float(values[t])) for t in top), key=lambda item: -item[1])
            output = Token(token, finish, is_drafted, float(values[token]), tuple(ranked))
        elif wanted == 0:
            output = Token(token, finish, is_drafted, float(logprobs[..., token].sum()))
        self.status.awaits_first_token = False
        if finish:
            job.is_over = True
        job.tell(output)

    def store(self, *, resident: bool = True) -> None:
        """Store all that has been computed, and let go of the cache."""
        request = self.request
        self.follow_reader()
        request.confirm_reply(is_from_one_sampler=True)
        is_warm = not self.job.max_tokens and request.position == len(request.tokens)
        if is_warm and self.job.is_fork:
            request.finish_as_fork()
        elif is_warm or request.reply:
            request.finish(resident=resident and self.job.stays_resident)
        else:
            request.end_early()
        if self.job.take_cache and self._has_last_token:
            self.job.take_cache(request.cache)
        request.release_cache()
        if self._pictured:
            self._pictured.forget_pictures()

    def suspend(self) -> None:
        """Store it, and make it wait as a prompt that ends with its reply so far."""
        self.store(resident=False)
        prompt, status = self.job.prompt, self.status
        tokens = np.concatenate([prompt.tokens, np.array(self.reply, prompt.tokens.dtype)])
        self.request = self._open(dataclasses.replace(prompt, tokens=tokens), is_counted=False)
        status.phase, status.position = Phase.WAITING, self.request.stored_tokens()
        status.prefill_end = len(tokens) - bool(self.job.max_tokens)
        status.captured_nbytes = 0
        self.note_surplus()

    def _open(self, prompt: Prompt, *, is_counted: bool) -> CachedRequest[MLXRunner]:
        how = {"salt": self.job.salt, "store": self.job.stores, "is_counted": is_counted}
        return open_request(self._manager, self.runner, prompt, **how)

    def _embed_pictures(self) -> None:
        request = self.request
        pictures = [p.pixel_values for p in self.job.prompt.pictures if p.start >= request.position]
        if pictures:
            rest = as_array(request.inputs[request.position :])
            embeddings = self.runner.target.model.embed_inputs(rest, pixel_values=pictures)
            mx.eval(embeddings)
            request.feed_embeddings(embeddings)

    def _follow_request(self) -> None:
        request, status = self.request, self.status
        status.phase, status.position = Phase.PREFILLING, request.position
        status.next_cut = next(iter(request.remaining_cuts()), status.prefill_end)
        status.checkpoints = [request.position + at for at in request.cuts_inside(status.next_cut)]
        is_one_pass = status.next_cut == status.prefill_end
        status.can_share_pass = self._is_plain_text and is_one_pass
