"""mlx-vlm's ``stream_generate`` and ``generate_step``, driven through a ``CachedRequest``."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_cache.api import own_cache
from mlx_cache.api.resuming import Start, resume
from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.models.vision import compat
from mlx_cache.models.vision.families import TOKEN_TYPES, Qwen, family_of
from mlx_cache.models.vision.options import FOR_REPLY, OURS, our_options, refusal, state_options
from mlx_cache.models.vision.prompt import NoKeyError, VisionPrompt
from mlx_cache.models.vision.runner import PictureRunner, VLMRunner
from mlx_cache.models.vision.tracked import TrackedVLM
from mlx_cache.reuse.keys import Images
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.report import Reuse
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.store import Cause
from mlx_cache.tokens import as_tokens

Results = Generator[Any, None, None]  # mlx-vlm's ``GenerationResult``s, each with a ``reuse``


def open_request(
    manager: StoreManager, tracked: TrackedModel, prompt: Any, given: dict[str, Any]
) -> CachedRequest[PictureRunner]:
    """Open a request for an engine's methods. Raise if the prompt cannot be cached."""
    assert isinstance(tracked, TrackedVLM)
    if not isinstance(prompt, str):
        given = given | {"input_ids": mx.array(as_tokens(prompt))[None]}
    elif tracked.processor is None:
        raise InputError("a text prompt needs a processor: give the engine one")
    try:
        return VisionCall(manager, tracked, tracked.processor, prompt, given).open()
    except NoKeyError as error:
        raise UnsupportedError(f"this prompt is not cached: {error}") from None


class VisionCall:
    """One call of ``stream_generate`` or ``generate_step``. ``given`` has its keywords, with the
    image, audio and video of the first, or the arrays of the second."""

    def __init__(
        self,
        manager: StoreManager,
        tracked: TrackedVLM,
        processor: Any,
        prompt: Any,
        given: dict[str, Any],
    ) -> None:
        self._manager, self._tracked, self._model = manager, tracked, tracked.original()
        self._processor, self._prompt = processor, prompt
        self._options = our_options(given)
        self._given = {k: v for k, v in given.items() if k not in OURS}

    def results(self) -> Results:
        try:
            request = self.open()
        except NoKeyError as error:
            why = str(error)
        else:
            yield from self._resumed(request)
            return
        yield from self._bypassed(why)

    def steps(self) -> Generator[Any, None, None]:
        try:
            request = self.open()
        except NoKeyError as error:
            self._manager.count(Reuse.bypassed(self._given["input_ids"].size, str(error)))
        else:
            self._restore(request)

            def start(*_: Any, **__: Any) -> Any:
                call = self._after_prefill(request)
                return compat.generate_step(pixel_values=None, mask=None, **call)

            yield from self._resume(request, start)
            return
        yield from compat.generate_step(model=self._model, **self._given)

    def open(self) -> CachedRequest[PictureRunner]:
        """Open the request. Raise ``NoKeyError`` if the call must go without the cache."""
        prompt = self._prepare()
        options = replace(self._options, compiled=False, drafts=False, **state_options(self._given))
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        runner = VLMRunner(self._tracked, options, tokenizer).with_prompt(prompt)
        if why := runner.refusal(len(prompt.ids)):
            raise NoKeyError(why)
        if (cache := self._given.get("prompt_cache")) is not None:
            if isinstance(prompt.family, Qwen):
                raise NoKeyError("this model keeps the positions of a caller's prompt_cache itself")
            if why := own_cache.why_unusable(cache, runner):
                raise NoKeyError(why)
        return CachedRequest(
            self._manager,
            runner,
            prompt.keys,
            salt=options.salt,
            store=options.store,
            images=Images.BY_CONTENT,
            inputs=prompt.ids,
        )

    def _prepare(self) -> VisionPrompt:
        """Run the processor, unless it is clear already that the request will be bypassed."""
        if why := self._tracked.refusal():
            self._tracked.warn_once(f"generating without the cache: {why}")
            raise NoKeyError(why)
        family, options = family_of(self._model), dict(self._given)
        assert family is not None
        image, audio, video = (options.pop(name, None) for name in ("image", "audio", "video"))
        if audio or video:
            raise NoKeyError("audio and video are not cached")
        inputs = (*family.picture_inputs, *TOKEN_TYPES)
        if why := refusal(options, inputs):
            raise NoKeyError(why)
        self._given = compat.prepare(
            self._model, self._processor, self._prompt, image or None, options
        )
        if why := refusal(self._given, inputs):  # the processor has added to them
            raise NoKeyError(why)
        return VisionPrompt.of(family, self._given)

    def _bypassed(self, why: str) -> Results:
        reuse = None
        stock = self._stock_results(model=self._model, **self._given)
        with contextlib.closing(stock):
            for result in stock:
                if reuse is None:
                    reuse = Reuse.bypassed(result.prompt_tokens, why)
                    self._manager.count(reuse)
                result.reuse = reuse
                yield result

    def _stock_results(self, model: Any, **keywords: Any) -> Any:
        return compat.stock_stream(model, self._processor, self._prompt, **keywords)

    def _restore(self, request: CachedRequest[PictureRunner]) -> None:
        request.require_feedable()
        with mx.stream(compat.generation_stream):
            request.restore()
        if self._options.compiled:
            why = "the compiled step is for mlx-lm's models"
            self._tracked.warn_once(f"decoding without compilation: {why}")
            request.report(*request.reasons, Cause.NOT_COMPILED.of(why))

    def _resume(self, request: CachedRequest[Any], start: Start) -> Generator[Any, None, None]:
        cache = self._given.get("prompt_cache")
        keywords = {"stream": compat.generation_stream, "prompt_cache": cache}
        return resume(request, keywords, start)

    def _resumed(self, request: CachedRequest[PictureRunner]) -> Results:
        started, prompt_tps, closing = time.perf_counter(), 0.0, []
        self._restore(request)

        def start(*_: Any, **__: Any) -> Results:
            """Yield the results that bring a token, and keep the closing one for the end."""
            nonlocal prompt_tps
            with contextlib.closing(self._stock_results(**self._after_prefill(request))) as stock:
                for num_tokens, result in enumerate(stock, 1):
                    prompt_tps = prompt_tps or len(request.tokens) / (time.perf_counter() - started)
                    result.prompt_tps, result.reuse = prompt_tps, request.reuse
                    result.cached_tokens = request.reuse.cached_tokens
                    if result.generation_tokens == num_tokens:
                        yield result
                    else:
                        closing.append(result)

        yield from self._resume(request, start)
        yield from closing

    def _after_prefill(self, request: CachedRequest[PictureRunner]) -> dict[str, Any]:
        """Return the keywords for mlx-vlm's loop. It is given the whole prompt, which its penalties
        and its thinking budget read, and a stand-in model that runs only the last token of it."""
        runner, given = request.runner, self._given
        model = runner.target.model.vlm

        def language_model(tokens: mx.array, inputs_embeds: Any, cache: Any, **rest: Any) -> Any:
            if inputs_embeds is not None:
                return runner.run_last_token(cache)
            return model.language_model(tokens, cache=cache, **rest)

        stand_in = SimpleNamespace(
            config=model.config,
            language_model=language_model,
            get_input_embeddings=lambda *_, **__: compat.InputEmbeddingsFeatures(
                mx.zeros((1, 1, 1))
            ),
        )
        return {
            "model": stand_in,
            "input_ids": given["input_ids"],
            "prompt_cache": request.cache,
            "prefill_step_size": None,
            **{name: value for name, value in given.items() if name in FOR_REPLY},
        }
