"""``TorchEngine``: the same store behind a transformers model. It never imports MLX."""

import re
import sys
from importlib import metadata
from typing import Any, NamedTuple

from mlx_cache.backends.tensors import Specs, difference, with_rows
from mlx_cache.backends.torch import TorchBackend, torch
from mlx_cache.engine.base import Engine
from mlx_cache.engine.core import Core, PathLike, Salt, claimed_identity
from mlx_cache.engine.labels import label
from mlx_cache.engine.planner import plan_steps
from mlx_cache.engine.reuse import Hit, Reuse, refusal_in
from mlx_cache.engine.tokens import Tokens, as_tokens, checked_tokenizer
from mlx_cache.errors import CacheError, InputError
from mlx_cache.inputs.sizes import Size
from mlx_cache.integrations import dynamic_cache
from mlx_cache.integrations.torch_identity import TorchIdentity, unkeyed
from mlx_cache.store import Chain, Commit, Query

_PREFILL_STEP = 2048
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


class _Snapshot(NamedTuple):
    identity: str
    rows: Specs  # of one token
    refusal: str | None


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
        self._model, self._tokenizer = model, checked_tokenizer(tokenizer)
        self._keyword = dynamic_cache.keyword(model)
        self._claimed = claimed_identity(model_id)
        self._name = model_id or model.config.name_or_path or model.config.model_type
        self._backend = TorchBackend(model.device)
        limits = {"memory_limit": memory_limit, "disk_limit": disk_limit}
        self._core = Core(
            self._backend, cache_dir=cache_dir, remote=remote, block_size=block_size, **limits
        )
        self._identity = TorchIdentity(self._backend)
        self._library = f"transformers {metadata.version('transformers')}"
        self._probed: tuple[Any, tuple[Specs, str | None]] | None = None
        self._snapshot()

    def generate(
        self, prompt: Any, *, salt: Salt = None, store: bool = True, **options: Any
    ) -> Any:
        """What ``model.generate`` returns for tokens; for a text prompt, the reply as text."""
        if not isinstance(store, bool):
            raise InputError(f"store must be True or False, not {store!r}")
        if isinstance(prompt, str) and options.get("num_return_sequences", 1) != 1:
            raise InputError("a text prompt gives one reply: give tokens for num_return_sequences")
        tokens = as_tokens(prompt, self._tokenizer)
        ids = torch.tensor(tokens, device=self._model.device)[None]
        snapshot = self._snapshot()
        cache = None
        if refusal := self._refusal(snapshot, tokens) or self._conflict(ids, options):
            self._core.record(Reuse.bypassed(len(tokens), refusal))
        else:
            cache = options[self._keyword] = self._fetch(snapshot, tokens, salt, store).cache
        output = self._model.generate(ids, **options)
        sequence = getattr(output, "sequences", output)[0]
        if cache is not None and store and self._snapshot() == snapshot:  # a callback may change it
            held = as_tokens(sequence[: cache.get_seq_length()])
            # Any other kind of output hands the cache to the caller.
            self._commit(snapshot, held, cache, salt, give_up=torch.is_tensor(output))
        if isinstance(prompt, str):
            return self._tokenizer.decode(sequence[len(tokens) :], skip_special_tokens=True)
        return output

    def prefill(self, prompt: Any, pin: bool = False, *, salt: Salt = None) -> Reuse:
        """Warm the cache with the whole prompt. A pinned prompt is never evicted."""
        tokens, snapshot = as_tokens(prompt, self._tokenizer), self._snapshot()
        hit, chain = self._fetch(snapshot, tokens, salt), None
        if self._refusal(snapshot, tokens) is None:
            position = hit.reuse.cached_tokens
            for cut in plan_steps(len(tokens) + 1, position, _PREFILL_STEP):
                self._feed(tokens[position:cut], hit.cache)
                is_last, position = cut == len(tokens), cut
                chain = self._commit(snapshot, tokens[:cut], hit.cache, salt, give_up=is_last)
        if pin and not (chain and self._core.store.pin(chain)):
            why = refusal_in(hit.reuse) or "it does not fit within the limits"
            raise CacheError(f"cannot pin the prompt: {why}")
        return hit.reuse

    def unpin(self, prompt: Any, *, salt: Salt = None) -> bool:
        """Let a pinned prompt be evicted again. False if it was not pinned."""
        tokens = as_tokens(prompt, self._tokenizer)
        return self._core.store.unpin(self._core.chain(self._snapshot().identity, salt, {}, tokens))

    def fetch(self, tokens: Any, *, salt: Salt = None) -> Hit:
        """A ``DynamicCache`` that holds the longest stored prefix, and is the caller's."""
        return self._fetch(self._snapshot(), as_tokens(tokens, self._tokenizer), salt)

    def commit(self, tokens: Any, cache: Any, *, salt: Salt = None) -> None:
        """Copy in a cache that holds exactly those tokens."""
        ids, snapshot = as_tokens(tokens, self._tokenizer), self._snapshot()
        if snapshot.refusal is None:
            if misfit := self._misfit(snapshot, cache, len(ids)):
                raise InputError(f"the cache does not fit: {misfit}")
            self._commit(snapshot, ids, cache, salt)

    def _fetch(self, snapshot: _Snapshot, tokens: Tokens, salt: Salt, store: bool = True) -> Hit:
        cache = dynamic_cache.new_cache(self._model.config)
        if refusal := self._refusal(snapshot, tokens):
            return Hit(cache, self._core.record(Reuse.bypassed(len(tokens), refusal)))
        query = Query(self._core.chain(snapshot.identity, salt, {}, tokens), len(tokens) - 1)
        takes = store and self._is_on_cpu
        restored = self._core.store.fetch(query, snapshot.rows, None, take_resident=takes)
        dynamic_cache.restore(cache, restored.rows, restored.match.cached_tokens)
        return Hit(cache, self._core.record(Reuse.of(restored, len(tokens))))

    def _commit(
        self, snapshot: _Snapshot, tokens: Tokens, cache: Any, salt: Salt, *, give_up: bool = False
    ) -> Chain | None:
        """``give_up`` a cache that nobody else holds, and the next turn need not copy it."""
        if self._refusal(snapshot, tokens):
            return None
        chain = self._core.chain(snapshot.identity, salt, {}, tokens)
        rows, named = dynamic_cache.capture_rows(cache), label(self._name, self._tokenizer, tokens)
        self._core.store.commit(
            Commit(chain, rows, {}, named, resident=give_up and self._is_on_cpu)
        )
        return chain

    @property
    def _is_on_cpu(self) -> bool:
        """Only then are there residents: ``memory_limit`` is no measure of a GPU's memory."""
        return bool(self._backend.device.type == "cpu")

    def _feed(self, tokens: Any, cache: Any) -> Any:
        with torch.no_grad():  # the base model, since nobody reads these logits
            ids = torch.tensor(tokens, device=self._model.device)[None]
            return self._model.base_model(input_ids=ids, use_cache=True, **{self._keyword: cache})

    def _snapshot(self) -> _Snapshot:
        model = self._model
        # A model_id vouches for the base model, and not for an adapter on it.
        claimed = None if getattr(model, "peft_config", None) else self._claimed
        identity = claimed or f"{self._library}:{self._identity.digest(model)}"
        if refusal := unkeyed(model):
            return _Snapshot(identity, {}, refusal)
        if self._probed is None or self._probed[0] != (model.dtype, model.device):
            self._backend.device = TorchBackend(model.device).device
            with torch.autocast(model.device.type, enabled=False):
                self._probed = (model.dtype, model.device), self._probe()
        rows, refusal = self._probed[1]
        return _Snapshot(identity, rows, refusal)

    def _probe(self) -> tuple[Specs, str | None]:
        """One token's rows, and why the model's state cannot be stored, if it cannot."""
        cache = dynamic_cache.new_cache(self._model.config)
        if unsupported := dynamic_cache.unsupported(cache):
            return {}, unsupported
        if len({parameter.device for parameter in self._model.parameters()}) > 1:
            return {}, "the model is spread over several devices"
        try:
            self._feed([1, 2], cache)
            self._feed([1, 3], twin := dynamic_cache.new_cache(self._model.config))
        except Exception as error:  # it wants a cache class of its own, or other inputs
            return {}, f"the model does not run on a DynamicCache ({error!r:.100})"
        rows, others = map(dynamic_cache.capture_rows, (cache, twin))
        if not rows:
            return {}, "the model keeps no state in a DynamicCache"
        a, b = (list(each.values())[-1][..., 0, :].float() for each in (rows, others))
        if (a - b).norm() > 1e-2 * a.norm():
            return {}, "the model's attention sees later tokens"
        return with_rows(self._backend.specs(rows), 1), None

    def _refusal(self, snapshot: _Snapshot, tokens: Tokens) -> str | None:
        config = self._model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        limit = sys.maxsize
        if rope.get("rope_type") in ("dynamic", "longrope"):
            limit = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        if len(tokens) > limit:
            return f"past token {limit} this model's RoPE depends on where the prefill is split"
        if torch.is_autocast_enabled(self._model.device.type):
            return "autocast changes the state's dtype"
        return snapshot.refusal

    def _conflict(self, ids: Any, options: dict[str, Any]) -> str | None:
        """Why these options of ``generate`` rule out the cache, if they do."""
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

    def _misfit(self, snapshot: _Snapshot, cache: Any, num_tokens: int) -> str | None:
        if unsupported := dynamic_cache.unsupported(cache):
            return unsupported
        found = self._backend.specs(dynamic_cache.capture_rows(cache))
        for spec in found.values():
            if spec.shape[0] != 1:
                return f"it holds a batch of {spec.shape[0]}, and only one sequence can be stored"
            if spec.shape[-2] != num_tokens:
                return f"it holds {spec.shape[-2]} tokens, not {num_tokens}"
        return difference(found, with_rows(snapshot.rows, num_tokens))
