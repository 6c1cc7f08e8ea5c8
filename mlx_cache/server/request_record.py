"""One request as its owner sees it, from its arrival to its end: a row, and lines in the log."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

from mlx_cache.chat.replies.events import End
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Prompt, Started
from mlx_cache.engine.policy import Phase, SequenceStatus
from mlx_cache.models.loading.served import ModelInfo
from mlx_cache.reuse.report import Reuse

State = Literal["waiting", "prefilling", "replying", "suspended", "done", "cancelled", "failed"]

_EXCERPT_CHARACTERS = 200
_EXCERPT_TOKENS = 40


class RequestRecord:
    """The counts are sums over the request's prompts and their replies. Only the event loop's
    thread changes a record."""

    def __init__(self, number: int, route: str, turn: Turn) -> None:
        self.number, self.route = number, route
        self.state: State = "waiting"
        self.error: str | None = None
        self.prompts: list[Prompt] = []  # from when they are rendered until the request ends
        self.parting: Json | None = None
        self.first_token_s: float | None = None  # since the arrival, as is the next
        self._last_token_s = 0.0
        self._time, self._arrived = time.time(), time.perf_counter()
        self._is_private, self._is_salted = turn.is_private, turn.salt is not None
        self._text, self._model = _excerpt(turn, None), ""
        self._reuse: Reuse | None = None
        self._prompt_tokens = self._prefilled_tokens = self._shared_tokens = 0
        self._reply_tokens = self._ended_tokens = self._drafted_tokens = 0
        self._queued_s = self._saved_s = 0.0

    def on_prompts(self, prompts: list[Prompt], turn: Turn, model: ModelInfo) -> None:
        self.prompts, self._prompt_tokens = prompts, sum(len(each.tokens) for each in prompts)
        self._model, self._text = model.name, _excerpt(turn, model.tokenizer)

    def on_started(self, started: Started, tokenizer: Any) -> None:
        if (reuse := self._reuse) is None:
            self._reuse, self._queued_s = started.reuse, started.queued_s
            self.parting = started.parting.texts(tokenizer) if started.parting else None
        else:
            self._reuse = replace(
                reuse,
                prompt_tokens=reuse.prompt_tokens + started.reuse.prompt_tokens,
                matched_tokens=reuse.matched_tokens + started.reuse.matched_tokens,
                cached_tokens=reuse.cached_tokens + started.reuse.cached_tokens,
            )
        self._shared_tokens += started.shared_tokens
        self._saved_s += started.saved_s

    def on_token(self) -> None:
        self.state, self._last_token_s = "replying", self.age_s
        self.first_token_s = self.first_token_s or self._last_token_s
        self._reply_tokens += 1

    def on_end_of_reply(self, end: End) -> None:
        self._ended_tokens += end.num_tokens
        self._drafted_tokens += end.drafted_tokens

    def follow(self, statuses: Mapping[int, list[SequenceStatus]]) -> None:
        """Take the state and the prefill's progress from the engine's sequences, which are given by
        the ``id`` of their prompt."""
        phases, prefilled_tokens = set(), 0
        for prompt in self.prompts:
            own = statuses.get(id(prompt), [])
            phases |= {each.phase for each in own}
            positions = [each.position for each in own if each.phase is not Phase.WAITING]
            prefilled_tokens += min(len(prompt.tokens), max(positions, default=0))
        self._prefilled_tokens = max(self._prefilled_tokens, prefilled_tokens)
        if phases == {Phase.WAITING}:
            self.state = "suspended" if self.first_token_s else "waiting"
        elif phases:
            self.state = "replying" if Phase.DECODING in phases else "prefilling"

    def close(self, state: State) -> None:
        self.state, self.prompts = state, []
        if state == "done":  # the engine may have gone on for a few tokens after a stop word
            self._reply_tokens = self._ended_tokens

    @property
    def age_s(self) -> float:
        return time.perf_counter() - self._arrived

    def row(self) -> Json:
        row = {
            "id": self.number,
            "time": self._time,
            "route": self.route,
            "model": self._model or None,
            "state": self.state,
            "error": self.error,
            "private": self._is_private,
            "salted": self._is_salted,
            "text": self._text,
            "prompt_tokens": self._prompt_tokens,
            "prefilled_tokens": self._prefilled_tokens,
        }
        if self._reuse is None:
            return row
        return row | {
            **asdict(self._reuse),
            "prefilled_tokens": self._reuse.prompt_tokens,
            "mostly_cached": is_mostly_cached(self._reuse),
            "parting": self.parting,
            "shared_tokens": self._shared_tokens,
            "seconds_saved": round(self._saved_s, 4),
            "queue_seconds": round(self._queued_s, 4),
            "first_token_seconds": self.first_token_s and round(self.first_token_s, 4),
            "reply_tokens": self._reply_tokens,
            "drafted_tokens": self._drafted_tokens,
            "tokens_per_second": self._tokens_per_s(),
        }

    def progress(self) -> str:
        """Say for the log how far the request has come."""
        counts = f"{self._prefilled_tokens} of {self._prompt_tokens} tokens prefilled"
        done = self._reply() if self.first_token_s else counts
        return f"{self.state} after {self.age_s:.1f} s, with {done}"

    def summary(self) -> str:
        """Say for the log what became of the request."""
        if (reuse := self._reuse) is None:
            return self.progress()
        line = (
            f"mostly {'cached' if is_mostly_cached(reuse) else 'prefilled'}: skipped "
            f"{reuse.cached_tokens} of {reuse.prompt_tokens} tokens, matched {reuse.matched_tokens}"
        )
        line += f", from {reuse.tier}" if reuse.tier else ""
        line += f" ({reuse.reason})" if reuse.reason else ""
        if self.first_token_s:
            line += f"; first token in {self.first_token_s:.2f} s, {self._saved_s:.2f} s saved"
            line += f"; {self.progress()}"
        return line

    def _reply(self) -> str:
        speed = f" at {tokens_per_s} tokens/s" if (tokens_per_s := self._tokens_per_s()) else ""
        drafted = f" ({self._drafted_tokens} drafted)" if self._drafted_tokens else ""
        noun = "token" if self._reply_tokens == 1 else "tokens"
        return f"a reply of {self._reply_tokens} {noun}{speed}{drafted}"

    def _tokens_per_s(self) -> float | None:
        seconds = self._last_token_s - (self.first_token_s or 0)
        is_known = self._reply_tokens > 1 and seconds > 0
        return round((self._reply_tokens - 1) / seconds, 1) if is_known else None


def is_mostly_cached(reuse: Reuse) -> bool:
    """Tell whether half of a prompt was skipped. A template's first tokens hit in every request, so
    a hit alone says little."""
    return 2 * reuse.cached_tokens >= reuse.prompt_tokens


def _excerpt(turn: Turn, tokenizer: Any) -> str | None:
    """Return the start of a chat's last text, or of the first plain prompt."""
    if turn.is_private:
        return None
    if turn.chat is not None:
        parts = (p for m in reversed(turn.chat.messages) for p in reversed(m["content"]))
        text = next((part["text"] for part in parts if part.get("text")), "")
    elif not isinstance(text := turn.texts[0], str):
        text = tokenizer.decode(text[:_EXCERPT_TOKENS]) if tokenizer else ""
    line = " ".join(text[:_EXCERPT_CHARACTERS].encode(errors="replace").decode().split())
    return line + "…" * (len(text) > _EXCERPT_CHARACTERS)
