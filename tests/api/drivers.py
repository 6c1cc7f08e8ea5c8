"""Every frontend behind one method, so that one suite can hold them all to the same contract."""

import argparse
import contextlib
import dataclasses
import itertools
import threading
from typing import NamedTuple

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

import mlx_cache
from mlx_cache.api.base import Engine
from mlx_cache.cli import serve_flags
from mlx_cache.cli.serve import read_settings
from mlx_cache.engine.jobs import Job, Prompt, Started, Token
from mlx_cache.engine.sampling import Sampling
from mlx_cache.engine.served import ServedEngine
from mlx_cache.integrations import PromptCache
from mlx_cache.server.model_names import ModelNames
from mlx_cache.tokens import as_tokens
from tests.support import tokenizer


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # of those tokens
    cached: int


def answer(pairs, engine):
    tokens, logprobs = zip(*((token, each[token].item()) for token, each in pairs), strict=True)
    return Answer(list(tokens), list(logprobs), engine.last_reuse.cached_tokens)


class Steps:
    """``ask`` takes ``read``, the number of tokens after which the reader goes away."""

    def __init__(self, folder, **options):
        self.engine = mlx_cache.CacheEngine(mlx_lm.load(folder)[0], tokenizer(), **options)

    def ask(self, prompt, max_tokens, read=None, **options):
        with contextlib.closing(self.start(prompt, max_tokens=max_tokens, **options)) as items:
            return answer(list(itertools.islice(items, read)), self.engine)

    def start(self, prompt, **options):
        return self.engine.generate_step(prompt, **options)

    def close(self):
        assert self.engine.check() == []
        self.engine.close()


class Stream(Steps):
    def start(self, prompt, **options):
        with contextlib.closing(self.engine.stream_generate(prompt, **options)) as responses:
            for response in responses:
                yield response.token, response.logprobs


class Batch(Steps):
    """Beside the prompt runs a shorter one, so that the batch has padding."""

    def ask(self, prompt, max_tokens, read=None, **options):
        options |= {"return_token_ids": True, "return_logprobs": True}
        limits = [read or max_tokens, 2]
        done = self.engine.batch_generate([prompt, [1, 4, 5]], max_tokens=limits, **options)
        return Answer(done.token_ids[0], done.logprobs[0], done.reuse[0].cached_tokens)


class OwnServer(Steps):
    """A caller's own loop, which inserts where mlx-lm's server does."""

    def __init__(self, folder, **options):
        self.model, self.engine = mlx_lm.load(folder)[0], PromptCache(**options)

    def start(self, prompt, max_tokens, salt=None, store=True):
        cache, rest = self.engine.fetch_nearest_cache(self.model, prompt, salt=salt)
        cache, held = cache or make_prompt_cache(self.model), prompt[:-1]

        def insert(cache_type):
            if store:
                self.engine.insert_cache(self.model, held, cache, cache_type=cache_type, salt=salt)

        if len(rest) > 1:
            self.model(mx.array(rest[:-1])[None], cache=cache)
            insert("user")
        held = list(prompt)
        try:
            last = mx.array(rest[-1:])
            for item in generate_step(last, self.model, prompt_cache=cache, max_tokens=max_tokens):
                held.append(item[0])
                yield item
        finally:
            insert("assistant")


def server_settings(folder, *flags, **cache_options):
    """Those of ``mlx-cache serve`` on a free port, with no disk unless ``cache_dir`` is given."""
    model = [] if folder is None else ["--model", folder]
    argv = [*model, "--port", 0, "--dtype", "float32", "--no-disk", *flags]
    settings = read_settings(serve_flags.parse(argparse.ArgumentParser(), list(map(str, argv))))
    return dataclasses.replace(settings, store_options=settings.store_options | cache_options)


class Submitted:
    """A job, and what the scheduler has told it."""

    def __init__(self, prompt, max_tokens, sampling=None, read=None, **how):
        self.told, self._is_over, self._read = [], threading.Event(), read
        sampling = sampling or Sampling(top_logprobs=0)
        self.job = Job(Prompt(as_tokens(prompt)), self._hear, max_tokens, sampling, **how)

    def _hear(self, output):
        self.told.append(output)
        if self._read and len(self.tokens) == self._read:
            self.job.is_over = True
        if self.job.is_over:
            self._is_over.set()

    @property
    def tokens(self):
        return [each for each in self.told if isinstance(each, Token)]

    @property
    def started(self):
        return next(each for each in self.told if isinstance(each, Started))

    def answer(self):
        assert self._is_over.wait(120)
        if isinstance(self.told[-1], Exception):
            raise self.told[-1]
        assert self.job.released.wait(120)
        ids, logprobs = [t.id for t in self.tokens], [t.logprob for t in self.tokens]
        return Answer(ids, logprobs, self.started.reuse.cached_tokens)


class Server(Steps):
    """The scheduler of ``mlx-cache serve``, without HTTP. Its replies have no end token."""

    def __init__(self, folder, *flags, **options):
        settings = server_settings(folder, *flags, **options)
        self.scheduler = ServedEngine(settings.loading, settings.limits)
        try:
            info = self.scheduler.load(
                ModelNames(settings.model, None, settings.draft_model).served
            )
            self.scheduler.open_store(**settings.store_options)
        except BaseException:
            self.scheduler.close()
            raise
        info.tokenizer.eos_token_ids = set()
        self.engine = Engine()
        self.engine._manager = self.scheduler.manager

    def ask(self, prompt, max_tokens, read=None, salt=None, store=True):
        submitted = Submitted(prompt, max_tokens, read=read, salt=salt, stores=store)
        self.scheduler.submit(submitted.job)
        return submitted.answer()

    def close(self):
        self.scheduler.finish()
        super().close()


class ServerInCompany(Server):
    """Beside each prompt decodes one that stores nothing."""

    def ask(self, prompt, max_tokens, read=None, salt=None, store=True):
        other = Submitted([1, 4, 5], max_tokens + 3, stores=False, salt="other")
        submitted = Submitted(prompt, max_tokens, read=read, salt=salt, stores=store)
        self.scheduler.submit(other.job, submitted.job)
        other.answer()
        return submitted.answer()


class Torch(Steps):
    def __init__(self, folder, **options):
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.engine = mlx_cache.TorchEngine(model, **options)

    def ask(self, prompt, max_tokens, read=None, **options):
        options |= {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
        done = self.engine.generate(prompt, max_new_tokens=read or max_tokens, **options)
        logprobs = (logits[0].log_softmax(-1) for logits in done.logits)
        tokens = done.sequences[0, len(prompt) :].tolist()
        return answer(zip(tokens, logprobs, strict=True), self.engine)
