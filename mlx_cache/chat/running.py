"""Running one turn on the engine: from its prompts to jobs, and from their tokens to events."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from mlx_cache.chat.continuing import outline
from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.recalling import note_reply, note_request
from mlx_cache.chat.replies.events import End, Event, Logprob, as_message
from mlx_cache.chat.replies.parsing.parser import ReplyParser
from mlx_cache.chat.replies.thinking_budget import ThinkingBudget
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.engine.drafts.following import FollowingDrafter
from mlx_cache.engine.jobs import Job, Output, Progress, Prompt, Started, Token
from mlx_cache.engine.sampling import Sampling

Mail = tuple[int, Output]  # the index of a choice, and what the engine has told its job


@dataclass
class _Choice:
    job: Job
    parser: ReplyParser
    has_begun: bool = False  # the engine has told it a token
    started: Started | None = None  # until its first token has been read
    prediction: FollowingDrafter | None = None  # here it only counts
    drafted_tokens: int = 0
    said: list[Event] = field(default_factory=list)

    def feed(self, token: Token) -> list[Event]:
        if self.parser.has_ended:
            return []
        self.drafted_tokens += token.is_drafted
        if self.job.num_read is not None:
            self.job.num_read += 1
        if self.prediction:
            self.prediction.extend(token.id)
        return [self._counted(e) if isinstance(e, End) else e for e in self.parser.feed(token)]

    def _counted(self, end: End) -> End:
        own = self.prediction
        counts = (own.num_accepted, own.num_rejected) if own else None
        return replace(end, drafted_tokens=self.drafted_tokens, prediction_tokens=counts)


class RunningTurn:
    """The choices of one turn: each sample of each prompt. The owner submits them, hands the mail
    that it is posted to ``read`` until ``has_ended``, and calls ``cancel`` however that ends."""

    def __init__(self, turn: Turn, renderer: Renderer, post: Callable[[Mail, bool], object]):
        """Render the turn and compile its grammar, which is too slow for an event loop. ``post``
        is called on the model's thread, with each piece of mail and whether it is urgent."""
        self.turn = renderer.prepare(turn, remember=turn.stores)
        self.prompts = renderer.prompts(self.turn)
        self.cached_tokens = 0  # of the prompts that have been restored so far
        self._renderer, self._post = renderer, post
        self._choices: list[_Choice] = []
        family = object()
        for prompt in self.prompts:
            self._add_choices(prompt, family)

    @property
    def has_ended(self) -> bool:
        return all(choice.parser.has_ended for choice in self._choices)

    def submit(self) -> None:
        """Hand the jobs to the engine. This may read the disk, so it is not for an event loop."""
        note_request(self.turn, self._renderer.notes)
        self._renderer.engine.submit(*(choice.job for choice in self._choices))

    def cancel(self) -> None:
        for choice in self._choices:
            self._renderer.engine.cancel(choice.job)

    def read(self, index: int, output: Output) -> list[Event | Started | Progress]:
        """Return the events of one piece of mail, or raise the job's failure. A prompt's
        ``Started`` comes once, together with its first token."""
        choice = self._choices[index]
        match output:
            case Token():
                started, choice.started = choice.started, None
                is_stop = output.id in self.turn.stop_tokens
                events = choice.feed(replace(output, finish="stop") if is_stop else output)
                choice.said += (event for event in events if not isinstance(event, Logprob))
                if events and choice.parser.has_ended:
                    self._renderer.engine.cancel(choice.job)
                    note_reply(self.turn, self.reply(index), self._renderer.notes)
                return [started, *events] if started else [*events]
            case Started() if choice.job.is_counted:
                choice.started = output
                self.cached_tokens += output.reuse.cached_tokens
            case Progress():
                return [output]
            case Exception() if not choice.parser.has_ended:
                raise output
        return []

    def reply(self, index: int) -> Json:
        """Return what a choice has said, as the assistant's message of chat completions."""
        return as_message(self._choices[index].said)

    def _add_choices(self, prompt: Prompt, family: object) -> None:
        turn, renderer = self.turn, self._renderer
        max_tokens = max(1, min(turn.max_tokens, renderer.context_length - len(prompt.tokens)))
        before, begun = np.split(prompt.tokens, [len(prompt.tokens) - prompt.num_reply_tokens])
        begins_thinking = turn.chat is not None and renderer.ends_in_thinking(before)
        grammar, enforced = renderer.grammars.of(turn, begins_thinking=begins_thinking)
        grammar = grammar.after(begun.tolist()) if grammar and len(begun) else grammar
        is_thinking = not turn.begun.text if turn.begun and len(begun) else begins_thinking
        sampling = replace(turn.sampling, grammar=grammar)
        sampling.check(renderer.info.vocab_size)
        may_end_early = turn.stops or turn.stop_tokens or turn.max_calls is not None
        for sample in range(turn.num_samples):
            job = Job(
                prompt,
                functools.partial(self._hear, len(self._choices)),
                max_tokens,
                replace(_with_own_seed(sampling, sample), limit=self._budget(is_thinking)),
                salt=turn.salt,
                stores=turn.stores,
                is_resumable=turn.chat is not None,
                is_counted=sample == 0,
                shows_text=sample == 0 and not turn.is_private,
                family=family,
                num_read=0 if may_end_early else None,
                prediction=renderer.predicted_tokens(turn),
            )
            parser = ReplyParser(
                renderer.tokenizer,
                turn,
                begins_thinking=begins_thinking,
                is_clipped=max_tokens < turn.max_tokens,
                enforced=enforced,
                begun=outline(turn.begun, before, renderer.tokenizer) if turn.begun else "",
            )
            prediction = None if job.prediction is None else FollowingDrafter(job.prediction)
            self._choices.append(_Choice(job, parser, prediction=prediction))

    def _budget(self, begins_thinking: bool) -> ThinkingBudget | None:
        turn, tokenizer = self.turn, self._renderer.tokenizer
        if turn.thinking_budget is None or turn.chat is None or not dialect_of(tokenizer).thinking:
            return None
        return ThinkingBudget(tokenizer, turn.thinking_budget, begins_thinking=begins_thinking)

    def _hear(self, index: int, output: Output) -> None:
        choice, is_urgent = self._choices[index], isinstance(output, Exception)
        if isinstance(output, Token):
            is_last = output.finish is not None or output.id in self.turn.stop_tokens
            is_urgent = is_last or not choice.has_begun
            choice.has_begun = True
        self._post((index, output), is_urgent)


def _with_own_seed(sampling: Sampling, sample: int) -> Sampling:
    seed = sampling.seed
    return sampling if seed is None else replace(sampling, seed=(seed + sample) % (1 << 64))
