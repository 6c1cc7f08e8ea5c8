"""Every frontend behind one method, so that one suite can hold them all to the same contract."""

import argparse
import contextlib
import itertools
from typing import NamedTuple

import mlx.core as mx
import mlx_lm
from mlx_lm import server
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

import mlx_cache
from mlx_cache.chats.chat import Chat
from mlx_cache.integrations import PromptCache
from mlx_cache.mlx_lm_compat import server as compat
from mlx_cache.serving.cache import ServerCache
from mlx_cache.serving.generator import Generator
from mlx_cache.serving.job import Job
from mlx_cache.serving.provider import Provider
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


def server_arguments(*flags):
    parsed = []
    parser = argparse.ArgumentParser()
    compat.run_server_main(parser, flags, lambda host, port, provider: parsed.append(provider))
    return parsed[0].cli_args


def generation_arguments(max_tokens, seed=None):
    model = server.ModelDescription("default_model", "default_model", None)
    sampling = server.SamplingArguments(0.0, 1.0, 0, 0.0, 0.0, 0.1)
    logits = server.LogitsProcessorArguments(None, 0.0, 20, 0.0, 20, 0.0, 20)
    return server.GenerationArguments(
        model, sampling, logits, [], max_tokens, 3, False, 0, seed, None
    )


class Server(Steps):
    """The generation thread of ``mlx-cache serve``, without HTTP."""

    seed = None

    def __init__(self, folder, *flags, **options):
        self.provider = Provider(server_arguments("--model", str(folder), *flags), "float32")
        self.engine, self._stack = ServerCache(self.provider, **options), contextlib.ExitStack()
        self._stack.enter_context(self.engine.installed())
        self.generator = Generator(self.provider, self.engine)
        self._stack.callback(self.generator.stop_and_join)
        self.provider.await_default()
        self._tokenizer = tokenizer()

    def ask(self, prompt, max_tokens, read=None, salt=None, store=True):
        self.provider.tokenizer = self._tokenizer  # transformers would load its own for Qwen
        text = self.provider.tokenizer.decode(prompt)
        request = server.CompletionRequest("text", text, [], None, None)
        return self.send(request, max_tokens, read, salt, store)

    def send(self, request, max_tokens, read=None, salt=None, store=True):
        chat = Chat.of(vars(request)) if request.messages else None
        request.job = Job("/test", chat, salt, store)
        arguments = generation_arguments(max_tokens, self.seed)
        context, responses = self.generator.generate(request, arguments)
        seen = list(itertools.islice(responses, read))
        context.stop()
        tokens, logprobs = [r.token for r in seen], [r.logprob for r in seen]
        return Answer(tokens, logprobs, context.prompt_cache_count)

    def close(self):
        self._stack.close()
        super().close()


class ServerAlone(Server):
    seed = 1  # which mlx-lm does not batch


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
