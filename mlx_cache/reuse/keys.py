"""The keys under which the state of one prompt and its reply is stored."""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from enum import Enum

from mlx_cache.errors import InputError
from mlx_cache.reuse.labels import label
from mlx_cache.reuse.origins import origin_of
from mlx_cache.reuse.passes import UNBOUNDED, Span, plan_spans, reply_spans
from mlx_cache.reuse.runner import ModelRunner
from mlx_cache.store import Chain, Match, PrefixStore, Query, Restored
from mlx_cache.store.behaviour import in_variant
from mlx_cache.store.tiers.base import Label
from mlx_cache.tokens import Tokens

Salt = str | bytes | None

_NAMESPACE_VERSION = 1  # a change here strands everything that is stored


class Images(Enum):
    """How the negative tokens that stand for a prompt's pictures were made."""

    BY_CONTENT = "from the pixels and their preprocessing"
    BY_URL = "from an address, which may show another picture later"


class PromptKeys:
    """Makes one prompt's chains and queries, for each of its spans and each digest of its model."""

    def __init__(
        self,
        runner: ModelRunner,
        tokens: Tokens,
        salt: Salt,
        block_size: int,
        store: PrefixStore | None,
        *,
        images: Images | None,
        sees_prefill: bool,
    ) -> None:
        """Without a ``store``, the keys are those of the first model with this content to come."""
        self.spans = plan_spans(len(tokens), runner.schedule, sees_prefill=sees_prefill)
        self.has_images, self.may_persist = images is not None, images is not Images.BY_URL
        self._runner, self.prompt, self._block_size = runner, tokens, block_size
        self._salt, self._sees_prefill = salt_digits(salt), sees_prefill
        self.origin = origin_of(runner, self._salt)
        self.earlier = range(len(runner.earlier_digests))
        self.readable_earlier = list(self.earlier)  # a check narrows it to those that passed
        self._store, self._namespaces = store, dict[tuple[Span, int | None], bytes]()

    def label(self) -> Label:
        return label(self._runner.name, self._runner.tokenizer, self.prompt, self.origin)

    def span_at(self, position: int) -> Span | None:
        """Return the position's span, or None if a cold run might not reach the state there."""
        spans = [*self.spans, *reply_spans(self.spans[-1], self._runner.schedule)]
        return next((span for span in spans if span.start < position <= span.end), None)

    def chain(self, span: Span, tokens: Tokens, earlier: int | None = None) -> Chain:
        """Return the tokens' chain in the span's namespace. ``earlier`` picks one of the runner's
        ``earlier_digests``, under which nothing is written any more."""
        behaviour = self._runner.behaviour if earlier is None else None
        if (span, earlier) not in self._namespaces:
            variant = self._variant if earlier is None else ""
            self._namespaces[span, earlier] = in_variant(self._namespace(span, earlier), variant)
        return Chain(self._namespaces[span, earlier], tokens.tobytes(), self._block_size, behaviour)

    def prompt_chain(self, earlier: int | None = None) -> Chain:
        """Return the chain for as much of the prompt as may be stored."""
        span = self.spans[-1]
        return self.chain(span, self.prompt[: max(1, span.end)], earlier)

    def readable_chains(self) -> list[Chain]:
        """Return the prompt's chain, and then the chains that earlier releases had for it."""
        return [self.prompt_chain(each) for each in (None, *self.earlier)]

    def earlier_of(self, span: Span, match: Match) -> int | None:
        """Return the earlier digest under which the match lies, or None if it is under today's."""
        found = match.blocks[0].entry.parent if match.blocks else None
        namespaces = {self.chain(span, self.prompt[:1], e).namespace: e for e in self.earlier}
        return namespaces.get(found) if found else None

    def query(self, span: Span, ceiling: int = UNBOUNDED) -> Query:
        tokens, schedule, length = self.prompt, self._runner.schedule, len(self.prompt)
        cold_cut = schedule.quantization_cut(length)

        def accepts(position: int) -> bool:
            if self.has_images and tokens[position - 1] == tokens[position] < 0:
                return False  # a picture is embedded whole
            counts_from_here = not self._sees_prefill and position < (cold_cut or 0)
            if counts_from_here and schedule.quantization_cut(length, position) != cold_cut:
                return False  # the caller's own steps would quantize elsewhere than a cold run's
            is_free = not span.fixed_splits or schedule.is_cold_cut(position, length)
            return position > span.start and is_free

        chain, reach = self.chain(span, tokens), min(span.end, length - 1, ceiling)
        return Query(chain, reach, self._runner.needs_checkpoint, accepts, self._runner.window)

    def deepest(
        self, store: PrefixStore, find: Callable[[Span, Query], Restored], ceiling: int = UNBOUNDED
    ) -> tuple[Span, Restored]:
        """Return the deepest hit that ``find`` gives in any span, or the most telling miss. Later
        spans lie deeper, so the last one that has anything has the most."""
        misses, asks_remote = [], True
        if len(self.spans) > 1:  # a miss in a later span is no cause to ask the remote
            local = (self._best_query(store, span, ceiling, False) for span in self.spans)
            cached = max(store.peek(query).match.cached_tokens for query in local)
            asks_remote = not cached or len(self.prompt) - 1 - cached > self._block_size
        queries = {span: self._best_query(store, span, ceiling, asks_remote) for span in self.spans}
        for span, query in reversed(queries.items()):
            restored = find(span, query)
            if restored.match.cached_tokens:
                return span, restored
            misses.append(restored)
        return self.spans[0], max(misses, key=lambda r: (bool(r.fault), r.match.matched_tokens))

    def _best_query(self, store: PrefixStore, span: Span, ceiling: int, asks_remote: bool) -> Query:
        """Return the span's query, in an earlier release's namespace if that has more to resume."""
        queries = [query := replace(self.query(span, ceiling), asks_remote=asks_remote)]
        for earlier in self.readable_earlier:
            if store.has_earlier(self.chain(span, self.prompt[:1], earlier).namespace, asks_remote):
                queries.append(replace(query, chain=self.chain(span, self.prompt, earlier)))
        if len(queries) == 1:
            return query
        return max(queries, key=lambda each: store.peek(each).match.cached_tokens)

    @functools.cached_property
    def _variant(self) -> str:
        if self._runner.behaviour is None or self._store is None:
            return ""
        return self._store.variant_for(self._namespace(self.spans[0], None), self._runner.behaviour)

    def _namespace(self, span: Span, earlier: int | None) -> bytes:
        runner = self._runner
        conditions = runner.conditions(span, self.prompt)
        conditions |= {} if self.may_persist else {"images": True}
        given = {name: value for name, value in conditions.items() if value is not None}
        identity = runner.identity
        for digest, old in () if earlier is None else runner.earlier_digests[earlier].items():
            identity = identity.replace(digest, old)
            given = {name: old if value == digest else value for name, value in given.items()}
        parts = [_NAMESPACE_VERSION, self._block_size, identity, self._salt, given]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def salt_digits(salt: Salt) -> str | None:
    if not isinstance(salt, str | bytes | None):
        raise InputError(f"a salt is text or bytes, not {type(salt).__name__}")
    if isinstance(salt, str):
        salt = salt.encode(errors="surrogatepass")
    return None if salt is None else salt.hex()


def claimed_identity(model_id: str | None) -> str | None:
    """Return the identity that a ``model_id`` gives the model, in place of a digest."""
    if model_id is not None and not (isinstance(model_id, str) and model_id.strip()):
        raise InputError(f"model_id must be text that is not empty, not {model_id!r}")
    return None if model_id is None else f"id:{model_id}"
