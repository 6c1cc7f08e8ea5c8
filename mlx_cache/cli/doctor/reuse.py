"""Each kind of reuse on the user's model, held to a cold run of stock mlx-lm."""

import functools
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.api.cache_engine import CacheEngine
from mlx_cache.cli.doctor import replies
from mlx_cache.cli.doctor.finding import Finding, Result
from mlx_cache.cli.doctor.replies import REPLY_TOKENS, Replies
from mlx_cache.layers import state
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.report import Reuse
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.retention import REWRITE_TOKENS

_PAST_A_BLOCK = 300
_LONGEST_WINDOW = 1024  # to fill a longer one would take minutes
_SHORT = 45
_BRANCH = 12  # tokens before a prompt's end: it resumes from what was captured inside a pass


class ReuseChecks:
    """The checks share one engine, and each builds on what the earlier ones have stored."""

    def __init__(self, model: Any, tokenizer: Any, folder: str, num_tokens: int | None) -> None:
        self._model, self._tokenizer, self._draw = model, tokenizer, random.Random(0)
        self._open = functools.partial(CacheEngine, model, tokenizer, cache_dir=folder)
        self.engine = self._open()
        self.runner = MLXRunner(TrackedModel(model, MLXBackend(), tokenizer), Options())
        self.runner.prepare_for_padding()
        window = self.runner.target.layout.config.get_max_window_size()
        length = num_tokens or max(_PAST_A_BLOCK, min(window, _LONGEST_WINDOW) + _SHORT)
        self._token = self._text(1)[0]
        self.prompt = self._text(length, is_start=True)
        self._branch = self.prompt[:-_BRANCH] + self._text(20)
        self._turn = self._branch + [self._token] * REPLY_TOKENS + self._text(20)
        self._short = self._text(_SHORT, is_start=True)
        self._colds: dict[tuple[int, ...], Replies] = {}
        limit = self.runner.schedule.split_limit
        self._minds_splits = limit is not None and limit < len(self._turn) + 2 * _SHORT

        split = self._stock(self.prompt, prefill_step_size=length // 7)  # also the warm-up
        logits = self._cold(self.prompt).logits(self.prompt)
        self.noise = replies.difference(split.logits(self.prompt), logits)
        self.tolerance = replies.tolerance(model, logits, 0 if self._minds_splits else self.noise)

    def all(self) -> dict[str, Callable[[], Finding]]:
        prompt, before_branch = self.prompt, len(self.prompt) - REWRITE_TOKENS
        return {
            "a first request": lambda: self._ask(self.engine, prompt, 0),
            "a repeat": lambda: self._ask(self.engine, prompt, len(prompt) - 1),
            "a restore from disk": self._from_disk,
            "a branch": lambda: self._ask(self.engine, self._branch, before_branch),
            "a next turn": lambda: self._ask(self.engine, self._turn, len(self._branch)),
            "a batch": self._batch,
            "a branch from that batch": self._after_batch,
            "state comes back bit for bit": self._round_trip,
            "the folder is sound": self._folder,
        }

    def _from_disk(self) -> Finding:
        self.engine.flush()
        with self._open() as restarted:
            return self._ask(restarted, self.prompt, len(self.prompt) - REWRITE_TOKENS)

    def _batch(self) -> Finding:
        """Check two batches: two short prompts, which are padded if the model allows it, and a long
        one that resumes beside a short one."""
        like = [self._short, self._text(9, is_start=True)]
        unlike = [self._turn + self._text(60), self._text(9, is_start=True)]
        ours = Replies(self._token)
        self.engine.batch_generate(like, **ours.options)
        reuse = self.engine.batch_generate(unlike, **ours.options).reuse[0]
        return self._judge(ours, like + unlike, reuse, len(self._turn) - REWRITE_TOKENS)

    def _after_batch(self) -> Finding:
        branch = self._short[:-_BRANCH] + self._text(20)
        return self._ask(self.engine, branch, _SHORT - REWRITE_TOKENS - 1)

    def _round_trip(self) -> Finding:
        """Compare restored state bit for bit, which shows faults that rounding would hide."""
        if self._minds_splits:
            return Finding(Result.SKIPPED, self.runner.split_cause)
        cache = make_prompt_cache(self._model)
        self._model(mx.array([self._short]), cache=cache)
        self.engine.commit(self._short, cache, salt="round trip")
        self.engine.flush()
        with self._open() as restarted:
            restored = restarted.fetch([*self._short, self._token], salt="round trip").cache
        return Finding.of(self._bits(restored) == self._bits(cache))

    def _folder(self) -> Finding:
        problems = self.engine.check()
        return Finding(Result.FAIL, problems[0]) if problems else Finding(Result.PASS)

    def _ask(self, engine: CacheEngine, prompt: list[int], due: int) -> Finding:
        ours = Replies(self._token).read(functools.partial(engine.generate_step, prompt))
        assert engine.last_reuse is not None
        finding = self._judge(ours, [prompt], engine.last_reuse, due)
        speedup = self._cold(prompt).first_token_s / ours.first_token_s
        return replace(finding, speedup=speedup if finding.cached_tokens else None)

    def _judge(self, ours: Replies, prompts: list[list[int]], reuse: Reuse, due: int) -> Finding:
        """Compare with a cold run, and require that at least ``due`` tokens were skipped."""
        pairs = [(ours.logits(prompt), self._cold(prompt).logits(prompt)) for prompt in prompts]
        gap = replies.difference(*(mx.concatenate(list(side)) for side in zip(*pairs, strict=True)))
        result, note = Result.PASS, ""
        if not gap <= self.tolerance:
            result, note = Result.FAIL, "it differs from a cold run"
        elif reuse.cached_tokens < due:
            result = Result.SKIPPED if self._minds_splits else Result.FAIL
            note = f"too little was reused: {reuse.reason}"
        return Finding(result, note, reuse.prompt_tokens, reuse.cached_tokens, gap)

    def _cold(self, prompt: list[int]) -> Replies:
        if tuple(prompt) not in self._colds:
            self._colds[tuple(prompt)] = self._stock(prompt)
        return self._colds[tuple(prompt)]

    def _stock(self, prompt: list[int], **options: Any) -> Replies:
        start = functools.partial(generate_step, mx.array(prompt), self._model, **options)
        return Replies(self._token).read(start)

    def _bits(self, cache: state.Cache) -> dict[str, bytes]:
        to_host = self.runner.tracked.backend.to_host
        rows = to_host(state.capture_rows(cache), slice(_SHORT))
        others = to_host(state.capture_checkpoint(cache).arrays)
        return {name: bits.tobytes() for name, bits in (rows | others).items()}

    def _text(self, num_tokens: int, *, is_start: bool = False) -> list[int]:
        """Make up sentences, which part from any others within a few tokens."""
        number = functools.partial(self._draw.randrange, 10, 1000)
        lines = (f"{number()} boats left pier {number()} at dawn. " for _ in range(num_tokens))
        tokens = self._tokenizer.encode("".join(lines), add_special_tokens=is_start)
        return list(tokens[:num_tokens])
