"""``TorchEngine``: the same store behind a transformers model. It never imports MLX."""

import re
from typing import Any

from mlx_cache import checks
from mlx_cache.api.base import Engine
from mlx_cache.errors import InputError
from mlx_cache.models.torch.runner import TorchRunner, TrackedTorchModel
from mlx_cache.reuse.keys import Salt
from mlx_cache.reuse.manager import PathLike, StoreManager
from mlx_cache.reuse.report import Hit, Reuse
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.warming import warm
from mlx_cache.sizes import Size
from mlx_cache.store.backends.torch import torch
from mlx_cache.tokens import as_tokens

_HARMLESS = {"generation_config", "logits_processor", "stopping_criteria", "streamer", "tokenizer"}
# Settings of `generate` that only choose tokens or shape the output. Any other may use the cache
# in a way of its own, so it bypasses ours.
_SAFE = re.compile(
    r"(max|min)_(new_tokens|length|time)|do_sample|temperature|top_[kph]|min_p|typical_p|.*_cutoff"
    r"|(repetition|length|exponential_decay_length)_penalty|no_repeat_ngram_size|bad_words_ids"
    r"|.*_token_id|.*suppress_tokens|sequence_bias|stop_strings|renormalize_logits|use_cache"
    r"|remove_invalid_values|output_(scores|logits)|return_dict_in_generate|early_stopping"
    r"|transformers_version|_.*"
)


class TorchEngine(Engine):
    """Prefix reuse for a transformers causal LM. The arguments are ``CacheEngine``'s."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        cache_dir: PathLike | None = None,
        memory_limit: Size | None = None,
        disk_limit: Size | None = None,
        remote: str | None = None,
        block_size: int = 256,
        model_id: str | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
            raise InputError(
                f"the model must be a transformers causal LM, not {type(model).__name__}"
            )
        self._model, self._tracked = model, TrackedTorchModel(model, tokenizer, model_id)
        self._tracked.snapshot()  # before the folder is opened, which evicts down to the limit
        limits = {"memory_limit": memory_limit, "disk_limit": disk_limit}
        self._manager = StoreManager(
            self._tracked.backend,
            cache_dir=cache_dir,
            remote=remote,
            block_size=block_size,
            **limits,
        )

    def generate(
        self, prompt: Any, *, salt: Salt = None, store: bool = True, **options: Any
    ) -> Any:
        """Run ``model.generate`` and return its result, or the reply's text for a text prompt."""
        checks.boolean("store", store)
        if isinstance(prompt, str) and options.get("num_return_sequences", 1) != 1:
            raise InputError("a text prompt gives one reply: give tokens for num_return_sequences")
        request = self._open(prompt, salt, store)
        request.require_feedable()
        ids = torch.tensor(request.tokens, device=self._model.device)[None]
        if not request.refusal:
            request.bypass_if(self._conflict(ids, options))
        request.restore()
        with request.ending_early_on_error():
            if not request.is_bypassed:
                options |= self._prefill_and_follow(request, options)
            output = self._model.generate(ids, **options)
        reply = getattr(output, "sequences", output)[0][len(request.tokens) :].tolist()
        for token in reply[max(0, request.position - len(request.tokens)) :]:
            request.on_token(token)
        # Any output but a tensor hands the cache to the caller, who may then write to it.
        request.finish(resident=torch.is_tensor(output))
        if isinstance(prompt, str):
            return self._tracked.tokenizer.decode(reply, skip_special_tokens=True)
        return output

    def prefill(self, prompt: Any, pin: bool = False, *, salt: Salt = None) -> Reuse:
        """Warm the cache with the whole prompt. A pinned prompt is never evicted."""
        request = self._open(prompt, salt)
        warm(self._manager, request, pin=pin)
        return request.reuse

    def unpin(self, prompt: Any, *, salt: Salt = None) -> bool:
        """Let a pinned prompt be evicted again, and tell whether it was pinned."""
        return self._open(prompt, salt).unpin()

    def fetch(self, tokens: Any, *, salt: Salt = None) -> Hit:
        """Return a ``DynamicCache`` with the longest stored prefix. The caller owns it."""
        request = self._open(tokens, salt)
        request.restore()
        return Hit(request.cache, request.reuse)

    def commit(self, tokens: Any, cache: Any, *, salt: Salt = None) -> None:
        """Store a copy of a cache that holds exactly those tokens."""
        request = self._open(tokens, salt)
        if not request.refusal:
            if misfit := request.runner.misfit(cache, len(request.tokens)):
                raise InputError(f"the cache does not fit: {misfit}")
            request.commit_cache(request.tokens, cache, resident=False)

    def _prefill_and_follow(
        self, request: CachedRequest[TorchRunner], options: dict[str, Any]
    ) -> dict[str, Any]:
        """Prefill all steps but the last, and return the options with which ``generate`` goes on.
        The request thus sees each step and each token, and can commit as it goes."""
        request.prefill(max(request.remaining_cuts()[:-1], default=request.position))

        def follow(fed_ids: Any, scores: Any) -> Any:
            if fed_ids.shape[1] > len(request.tokens):
                request.on_token(int(fed_ids[0, -1]))
                request.before_step()
            return scores

        processors = [*(options.get("logits_processor") or ()), follow]
        return {self._tracked.cache_keyword: request.cache, "logits_processor": processors}

    def _open(self, prompt: Any, salt: Salt, store: bool = True) -> CachedRequest[TorchRunner]:
        tokens, runner = as_tokens(prompt, self._tracked.tokenizer), TorchRunner(self._tracked)
        return CachedRequest(self._manager, runner, tokens, salt=salt, store=store)

    def _conflict(self, ids: Any, options: dict[str, Any]) -> str | None:
        """Return why these options of ``generate`` rule out the cache, or None if they do not."""
        defaults = self._model.generation_config.to_dict()
        given = options["generation_config"].to_dict() if options.get("generation_config") else {}
        settings = defaults | {k: v for k, v in given.items() if v is not None} | options
        names = sorted(options.keys() - defaults.keys() - _HARMLESS - {"attention_mask"})
        neutral = {"num_beams": 1, "num_return_sequences": 1}
        names += [
            name
            for name in defaults
            if settings[name] and settings[name] != neutral.get(name) and not _SAFE.fullmatch(name)
        ]
        names += ["use_cache"] if settings.get("use_cache") is False else []
        if names:
            return f"{names[0]} is set"
        mask, pad = options.get("attention_mask"), settings.get("pad_token_id")
        stops = settings.get("eos_token_id")
        if (
            mask is None
            and pad is not None
            and pad not in (stops if isinstance(stops, list) else [stops])
        ):
            mask = ids != pad  # as transformers infers it
        return (
            None
            if mask is None or torch.as_tensor(mask).all()
            else "some of the prompt is masked as padding"
        )
